"""The bus: which plugin implements which hook, in what order, and how a hook is called."""
