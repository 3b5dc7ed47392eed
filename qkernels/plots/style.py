"""One look for every figure, and one colour for each contender."""

import base64
import io
import textwrap
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

import matplotlib as mpl
import seaborn as sns
from IPython.display import Image
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from qkernels.atomic import write_atomically

_PALETTE = sns.color_palette("colorblind").as_hex()
SERIES = {  # label, colour, marker
    "ggml": ("llama.cpp (better layout)", _PALETTE[3], "s"),
    "dot": ("qkernels dot product", _PALETTE[0], "o"),
    "lut": ("qkernels table lookup", _PALETTE[2], "^"),
    "dot-exact": ("qkernels exact", _PALETTE[9], "P"),
    "lut-exact": ("qkernels table lookup, exact", _PALETTE[8], "X"),
    "triton": ("qkernels Triton", _PALETTE[0], "o"),
    "onnxruntime": ("ONNX Runtime", _PALETTE[1], "v"),
    "onnxruntime-exact": ("ONNX Runtime exact", _PALETTE[7], "<"),
    "triton-untuned": ("qkernels Triton, untuned", _PALETTE[9], "P"),
    "triton-int8-token": ("qkernels Triton, int8 tokens", _PALETTE[2], "^"),
    "triton-experimental": ("qkernels experimental", "#004488", "h"),
    "triton-experimental-int8-token": ("qkernels experimental, int8 tokens", "#117733", "H"),
    "humming": ("Humming", "#332288", "*"),
    "humming-w4a8": ("Humming, int8 tokens", "#6699CC", "*"),
    "machete": ("Machete", "#444444", "v"),
    "marlin": ("Marlin", _PALETTE[7], "<"),
    "gemlite": ("GemLite", _PALETTE[8], ">"),
    "gemlite-max": ("GemLite, fully tuned", "#999933", ">"),
    "bitsandbytes": ("bitsandbytes", _PALETTE[5], "p"),
    "ggml-cuda": ("llama.cpp CUDA", _PALETTE[3], "s"),
    "torch-int4": ("torch int4", _PALETTE[4], "X"),
    "torch-int8": ("torch int8", "#994455", "d"),
    "torch-fp8": ("torch fp8", "#EE99AA", "d"),
    "dense-float32": ("dense float32", _PALETTE[5], "D"),
    "dense-float16": ("dense float16", _PALETTE[1], "D"),
    "dense-bfloat16": ("dense bfloat16", _PALETTE[6], "D"),
    "dense-loop": ("dense loop over experts", _PALETTE[5], "D"),
    "dense-grouped": ("dense grouped matmul", _PALETTE[4], "d"),
    "unfused": ("dequantize first", _PALETTE[3], "s"),
    "unfused-compiled": ("dequantize first, compiled", _PALETTE[1], "D"),
    "fused": ("fused", _PALETTE[0], "o"),
    "fused-compiled": ("fused, compiled", _PALETTE[9], "P"),
    "naive-float32": ("naive float32", _PALETTE[3], "s"),
    "optimised-float32": ("optimised float32", _PALETTE[1], "D"),
    "naive-int4": ("naive int4", _PALETTE[2], "^"),
    "q5k-narrow": ("narrow loads", _PALETTE[7], "v"),
    "q5k-wide": ("wide loads", _PALETTE[2], "^"),
    "q5k-narrow-2rows": ("narrow, two rows", _PALETTE[5], "<"),
    "q5k-wide-2rows": ("wide, two rows", _PALETTE[4], ">"),
    "gathered": ("gathered matrix-vector", _PALETTE[9], "o"),
    "tiled": ("a tile for each pair", _PALETTE[2], "^"),
    "grouped": ("grouped by expert", _PALETTE[1], "s"),
}
_GUESTS = ("#000000", "#882255", "#225522", "#663333", "#555588", "#666633", "#AA4499")
ROOF: dict[str, Any] = {"color": "0.35", "linestyle": ":", "linewidth": 1}
LIMIT: dict[str, Any] = ROOF | {"marker": "_"}
LINESTYLES = ("-", "--", "-.", (0, (5, 1, 1, 1, 1, 1)))
_EMBEDDED_FONTS = {"pdf.fonttype": 42}  # TrueType: publishers refuse the default, Type 3


@dataclass(frozen=True)
class Style:
    """What a figure's parameters may choose."""

    shapes: Sequence[str] | None = None
    contenders: Sequence[str] | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    width: float = 12
    font_size: float = 9

    def name(self, text: str) -> str:
        return self.labels.get(text, text)


def look(contender: str) -> tuple[str, str, str]:
    """A guest's follows from its name, so that it is the same in every figure."""
    colour, marker = divmod(zlib.crc32(contender.encode()) % (len(_GUESTS) * 5), 5)
    return SERIES.get(contender, (contender, _GUESTS[colour], "*hHd8"[marker]))


def ordered(series: Iterable[str]) -> list[str]:
    return sorted(set(series), key=lambda name: ([*SERIES, name].index(name), name))


def legend_entry(series: str, names: Mapping[str, str], linestyle: str = "-") -> Line2D:
    label, colour, marker = look(series)
    label = names.get(series, label)
    return Line2D([], [], color=colour, marker=marker, markersize=5, label=label, ls=linestyle)


def title(shape: str, room: int) -> str:
    """A tensor's name may break after any dot."""
    return textwrap.fill(shape.replace(".", ". "), max(room, 8)).replace(". ", ".")


def with_threads(text: str, threads: int) -> str:
    """A GPU's cases have no thread count."""
    return f"{text}, {threads} thread{'s' if threads > 1 else ''}" if threads else text


@contextmanager
def paper_style(font_size: float) -> Iterator[None]:
    sizes = ("font.size", "axes.titlesize", "axes.labelsize", "legend.fontsize", "figure.labelsize")
    ticks = ("xtick.labelsize", "ytick.labelsize")
    settings = {
        **sns.axes_style("whitegrid"),
        **dict.fromkeys(sizes, font_size),
        **dict.fromkeys(ticks, 0.9 * font_size),
        "font.sans-serif": ["DejaVu Sans"],  # ships with matplotlib, so it is the same anywhere
        "grid.color": "0.92",
        "text.parse_math": False,  # labels come from users' files
    }
    with mpl.rc_context(settings):
        yield


def save(figure: Figure, stem: Path) -> Image:
    """Write a PNG and a PDF of exactly the figure's size. The result shows in a notebook."""
    for kind, metadata in (("pdf", {"CreationDate": None}), ("png", {})):
        data = io.BytesIO()
        with mpl.rc_context(_EMBEDDED_FONTS):  # type: ignore[arg-type]
            figure.savefig(data, format=kind, dpi=150, metadata=metadata)
        write_atomically(stem.with_name(f"{stem.name}.{kind}"), data.getvalue())
    return Image(data.getvalue(), alt=figure.get_supxlabel().replace("\n", " "))


def inline(figure: Figure, description: str) -> str:
    """HTML that holds the picture itself."""
    figure.savefig(data := io.BytesIO(), format="png", dpi=110)
    source = f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"
    return f'<img src="{source}" alt="{escape(description)}" style="max-width: 100%">'
