"""The test kit, which `trainbus.testing` exports."""
