"""One reader for graph files, node tables and the paper's data sets."""

from .dataset import Dataset, DatasetError, MissingColumnError, Split
from .generated import contextual_block_model, minesweeper
from .named import NAMES
from .options import SOURCE_HELP, add_arguments, given_options, load_from_arguments
from .reader import EDGE_LIST_OPTIONS, NODE_TABLE_OPTIONS, is_edge_list, load, locate

__all__ = [
    "EDGE_LIST_OPTIONS",
    "NAMES",
    "NODE_TABLE_OPTIONS",
    "SOURCE_HELP",
    "Dataset",
    "DatasetError",
    "MissingColumnError",
    "Split",
    "add_arguments",
    "contextual_block_model",
    "given_options",
    "is_edge_list",
    "load",
    "load_from_arguments",
    "locate",
    "minesweeper",
]
