"""The `trainbus` command and the test kit. The engine imports nothing from here."""
