"""The commands `trainbus fit`, `validate`, `test` and `predict`, which run a YAML file."""

__all__: list[str] = []
