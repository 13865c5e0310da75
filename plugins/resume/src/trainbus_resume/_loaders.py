"""What a resume can tell of a loader without iterating it."""

from torch.utils.data import DataLoader, IterableDataset

from trainbus.loaders import stream_stages


def ordered_in_advance(loader: object) -> bool:
    """Return whether what was drawn for earlier samples has no bearing on later ones."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    samplers = (s for s in (loader.sampler, loader.batch_sampler) if s is not None)
    return all(type(s).__module__.startswith(("torch", "trainbus")) for s in samplers)


def loads_in_process(loader: object) -> bool:
    return isinstance(loader, DataLoader) and not loader.num_workers


def has_shuffle_buffer(loader: object) -> bool:
    """Return whether a stream of `datasets` holds rows back, which its state leaves out."""
    stages = stream_stages(getattr(loader, "dataset", loader))
    return any(hasattr(stage, "buffer_size") for stage in stages)
