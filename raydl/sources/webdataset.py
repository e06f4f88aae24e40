from raydl.formats.options import MAX_RECORD_BYTES
from raydl.formats.tar.format import TarData
from raydl.sources.base import BuiltInSource
from raydl.storage.listing import Paths, list_files
from raydl.storage.names import format_of
from raydl.storage.splits import SplitArgument


class WebDataset(BuiltInSource):
    """Uncompressed tar shards. Members that share a name are a sample, with extensions as fields.

    `cls`, `txt`, `json` and `npy` members are decoded; all others stay bytes.
    `column("__key__")` gives the samples' names. If the files hold several splits, `split`
    chooses: a name such as "train", a list of names, or "all".

    Example:
        shards = sources.WebDataset("train-{000..003}.tar")
        raydl.Loader(shards, global_batch_size=256, transform=[T.Decode("jpg")])
    """

    def __init__(
        self,
        paths: Paths,
        *,
        split: SplitArgument = None,
        filesystem: object = None,
        max_record_bytes: int = MAX_RECORD_BYTES,
    ) -> None:
        files = list_files(paths, filesystem, lambda file: format_of(file.path) == "tar", split)
        super().__init__(TarData(type(self).__name__, files, max_record_bytes))
