"""What Ray Train asks of the objects in `datasets=`, besides `streaming_split` and `iterator`.

Ray does not document it, so tests/integrations/test_ray_contract.py pins it.
"""

from types import SimpleNamespace


class TrainDataset:
    name: str | None = None

    def set_name(self, name: str | None) -> None:
        """Called by Ray Train, with the key in `datasets=`."""
        self.name = name

    @staticmethod
    def copy(ds: "TrainDataset") -> "TrainDataset":
        """Called by Ray Train before it changes `context`, which here changes nothing."""
        return ds

    @property
    def context(self) -> SimpleNamespace:
        """Takes the Ray Data options that Ray Train sets. None of them applies to a loader."""
        return SimpleNamespace()
