"""One reader for graph files, node tables and the paper's data sets."""

from .dataset import Dataset, DatasetError, Split
from .generated import contextual_block_model
from .named import NAMES
from .options import SOURCE_HELP, add_arguments, load_from_arguments
from .reader import load, locate

__all__ = [
    "NAMES",
    "SOURCE_HELP",
    "Dataset",
    "DatasetError",
    "Split",
    "add_arguments",
    "contextual_block_model",
    "load",
    "load_from_arguments",
    "locate",
]
