"""Any text, as LaTeX that compiles without a package for it."""

import re
import unicodedata

from pylatexenc.latexencode import get_builtin_uni2latex_dict

_SPECIAL = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},
    **{
        character: rf"{{\fontencoding{{T1}}\selectfont {character}}}"
        for character in '"«»‹›‚„ÐðÞþĄąĐđĘęĮįŊŋŲų'
    },
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "–": "--",
}
_BROKEN = "ŉɛ˛ΐϒ⊏⊐♭♮♯⟿"  # pylatexenc's commands for these do not compile
_COMMANDS = {k: v for k, v in get_builtin_uni2latex_dict().items() if chr(k) not in _BROKEN}
_ALWAYS_DEFINED = re.compile("[À-ſΑ-Ωα-ω≤≥≠≈∞→°µ²³—‘’“”]")


def escaped(text: str) -> str:
    return "".join(map(_character, unicodedata.normalize("NFC", " ".join(text.split()))))


def _character(character: str) -> str:
    if character in _SPECIAL or (character.isascii() and character.isprintable()):
        return _SPECIAL.get(character, character)
    # XeTeX and LuaTeX take any character. pdfTeX shows the code of one that it has no command for.
    code = f"{{[}}U+{ord(character):04X}{{]}}"
    fallback = rf"\ifdefined\Umathcode {character}\else {code}\fi{{}}"
    command = _COMMANDS.get(ord(character)) if character.isprintable() else None
    if command is None:
        return fallback if character.isprintable() else code
    result = f"{{{command}}}"
    if not _ALWAYS_DEFINED.match(character):
        for name in set(re.findall(r"\\[A-Za-z]+", command)) - {r"\ensuremath"}:
            result = rf"\ifdefined{name}{result}\else{fallback}\fi{{}}"
    return result
