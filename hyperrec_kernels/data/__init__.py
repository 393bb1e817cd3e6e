"""Data sets: readers, preprocessing and the built-in synthetic data."""

__lazy_modules__ = [
    "hyperrec_kernels.data.events",
    "hyperrec_kernels.data.generation",
    "hyperrec_kernels.data.graph",
    "hyperrec_kernels.data.options",
]

from hyperrec_kernels.data.dataset import Dataset
from hyperrec_kernels.data.events import Events, read_events
from hyperrec_kernels.data.generation import synthetic
from hyperrec_kernels.data.graph import Graph, read_graph
from hyperrec_kernels.data.messages import DataError
from hyperrec_kernels.data.options import ReadOptions
from hyperrec_kernels.data.readers.files import FilePath, FileSource

__all__ = [
    "DataError",
    "Dataset",
    "Events",
    "FilePath",
    "FileSource",
    "Graph",
    "ReadOptions",
    "read_events",
    "read_graph",
    "synthetic",
]
