"""The lists of module names in quantization configs, matched as each quantizer matches them."""

import re
import time
from collections.abc import Iterable
from fnmatch import translate
from itertools import groupby
from typing import Any

import regex

from hotslice.errors import HotsliceError

MAX_EXPRESSIONS = 5_000
MAX_EXPRESSION_TEXT = 500_000
# The time budget for matching: a base, plus an allowance per module, so that it stays linear.
_BASE_SECONDS, _SECONDS_PER_MODULE = 1.0, 0.001

# A config may use the live model's name for a module, whose prefix differs from the stored one.
_ROOT = re.compile(r"^(?:(?:model|language_model|backbone)\.)+")
# `regex` can time out, which `re` cannot; but it expands counted repeats as it compiles.
_LONG_REPEAT = re.compile(r"\{\d*,?\d{3}|\}[^{]*\)\{")
# Flags and references to groups would change their meaning in an alternation.
_CONTEXT_DEPENDENT = re.compile(r"\(\?[^:!=>s]|\(\?s[^:]|\\[\dg]")
_END = "."  # The trie's end marker, which no component of a dotted name can equal.


def strip_root_prefix(module: str) -> str:
    return _ROOT.sub("", module)


class Expressions[T]:
    """Regular expressions, anchored at the start, each with a value. The first match wins."""

    def __init__(self, entries: Iterable[tuple[str, T]]) -> None:
        entries = list(entries)
        if len(entries) > MAX_EXPRESSIONS or sum(len(e) for e, _ in entries) > MAX_EXPRESSION_TEXT:
            raise HotsliceError(
                f"The checkpoint's quantization config has over {MAX_EXPRESSIONS:,} patterns, or "
                f"{MAX_EXPRESSION_TEXT:,} characters of them, which is the limit. Shorten the list."
            )
        self._compiled: list[tuple[regex.Pattern[str], T]] = []
        self._seconds_left = _BASE_SECONDS
        valid = (entry for entry in entries if _is_valid(entry[0]))
        for (value, is_standalone), run in groupby(
            valid, lambda e: (e[1], bool(_CONTEXT_DEPENDENT.search(e[0])))
        ):
            texts = [text for text, _ in run]
            texts = texts if is_standalone else ["|".join(texts)]
            self._compiled += [(regex.compile(text), value) for text in texts]

    def find(self, module: str) -> T | None:
        if not self._compiled:
            return None
        self._seconds_left += _SECONDS_PER_MODULE
        deadline = (now := time.thread_time()) + self._seconds_left
        try:
            for expression, value in self._compiled:
                if now > deadline:
                    raise TimeoutError
                is_match = expression.match(module, timeout=_BASE_SECONDS)
                now = time.thread_time()
                if is_match:
                    return value
            return None
        except TimeoutError:
            raise HotsliceError(
                "The patterns in the checkpoint's quantization config take too long to match. "
                "Simplify them, or use another copy of the checkpoint."
            ) from None
        finally:
            self._seconds_left = deadline - now


class Targets[T]:
    """compressed-tensors' order: an exact name, then `re:` patterns in order, then a class."""

    def __init__(self, targets: dict[str, T]) -> None:
        self._names = {strip_root_prefix(name): value for name, value in targets.items()}
        patterns = sorted(target for target in targets if target.startswith("re:"))
        self._expressions = Expressions((target[3:], targets[target]) for target in patterns)

    def find_by_name(self, module: str) -> T | None:
        return self._names.get(strip_root_prefix(module))

    def find(self, module: str, kind: str) -> T | None:
        return self.find_by_name(module) or self._expressions.find(module) or self._names.get(kind)


class Patterns:
    """Other libraries' matching: globs, `re:` patterns, and names that may be any run of a module's
    dotted parts, such as `mlp.gate`. Each covers the modules inside the one that it matches.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        self._trie: dict[str, Any] = {}
        self._prefixes: set[str] = set()
        expressions, globs = [], []
        for pattern in dict.fromkeys(patterns):
            if pattern.startswith("re:"):
                expressions.append(pattern[3:])
            elif "*" in pattern[:-1] or "?" in pattern:
                globs.append(translate(f"{pattern}.*"))
            elif pattern.endswith("*"):  # ModelOpt writes thousands of these.
                self._prefixes.add(pattern[:-1])
            else:
                node = self._trie
                for part in strip_root_prefix(pattern).removesuffix(".").split("."):
                    node = node.setdefault(part, {})
                node[_END] = True
        self._lengths = sorted({len(prefix) for prefix in self._prefixes})
        self._expressions = Expressions((expression, True) for expression in expressions)
        self._globs = Expressions((glob, True) for glob in globs)

    def match(self, module: str) -> bool:
        for length in self._lengths:
            if length > len(module):
                break
            if module[:length] in self._prefixes:
                return True
        nodes: list[dict[str, Any]] = []
        for part in module.split(".") if self._trie else ():
            if nodes or part in self._trie:
                nodes = [node[part] for node in (*nodes, self._trie) if part in node]
                if any(_END in node for node in nodes):
                    return True
        # With the trailing dot, `<glob>.*` matches the module itself as well as its submodules.
        return bool(self._expressions.find(module) or self._globs.find(f"{module}."))


def _is_valid(expression: str) -> bool:
    if len(expression) >= 10_000 or _LONG_REPEAT.search(expression):
        return False
    try:
        regex.compile(expression)
    except (regex.error, RecursionError, ValueError, KeyError, OverflowError):
        return False
    return True
