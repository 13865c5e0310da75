"""A run on trainbus's loop, and the plugins that call Lightning's hooks from it."""
