"""What the bits mean: the format table, the canonical form, quantizers, and others' packings."""

from qkernels.formats.canonical import Canonical
from qkernels.formats.row import Encoding, Factor, Format
from qkernels.formats.table import FORMATS, define_format, get_format

__all__ = ["FORMATS", "Canonical", "Encoding", "Factor", "Format", "define_format", "get_format"]
