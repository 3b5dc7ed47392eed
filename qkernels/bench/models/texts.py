"""The text that a plan is chosen on and checked on."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

BUILT_IN = "python"
WINDOWS = 8


@dataclass(frozen=True)
class Text:
    name: str
    content: str

    @classmethod
    def read(cls, name: str, root: Path = Path()) -> Self:
        """A file, or the language reference that comes with Python."""
        if name == BUILT_IN:
            from pydoc_data.topics import topics

            return cls("Python's language reference", "\n".join(dict.fromkeys(topics.values())))
        try:
            data = (root / Path(name).expanduser()).read_bytes()
            content = data.decode(json.detect_encoding(data))
        except OSError as error:
            raise ValueError(f"cannot read {name}: {error.strerror}") from None
        except UnicodeError as error:
            raise ValueError(f"{name} is not UTF-8 or UTF-16 text: {error}") from None
        return cls(Path(name).name, content.replace("\r\n", "\n"))

    def __str__(self) -> str:
        return f"{self.name} {hashlib.sha256(self.content.encode()).hexdigest()[:8]}"

    def windows(self, tokenizer: Any, tokens: int) -> tuple[Tensor, Tensor]:
        """[window, token] from the start of each half: one to choose on, and one to check on."""
        lead = [t for t in tokenizer("").input_ids if t == tokenizer.bos_token_id][:1]
        halves, middle = [], len(self.content) // 2
        for half in (self.content[:middle], self.content[middle:]):
            ids = tokenizer(half[: 20 * tokens], add_special_tokens=False, verbose=False).input_ids
            if (length := min(len(ids), tokens) // WINDOWS) < 4:
                raise ValueError(f"half of the text has {len(ids)} tokens, and needs {4 * WINDOWS}")
            halves.append(torch.tensor([lead + ids[w * length :][:length] for w in range(WINDOWS)]))
        return halves[0], halves[1]
