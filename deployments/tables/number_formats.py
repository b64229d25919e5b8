"""Renders a number or a date as a spreadsheet displays it. openpyxl reads number formats, but does not apply them."""

import re
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Decimal
from fractions import Fraction
from typing import Any

_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\[\]]*\]|general|am/pm|y+|m+|d+|h+|s+|e[+-]|.', re.IGNORECASE | re.DOTALL)
_CONDITION = re.compile(r"\[(<>|[<>]=?|=)(-?[\d.]+)\]")
_FRACTION = re.compile(r"(# )?[?#]+/(\?+|\d+)")
_DATE_FIELD = re.compile(r"\[?([ymdhs])\1*\]?")
_PLACEHOLDERS = ("0", "#", "?")
_STRFTIME_CODES = {"yy": "%y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "am/pm": "%p"}
_EPOCH = datetime(1899, 12, 30)
# These two built-in formats depend on the viewer's locale, so they are rendered in ISO order.
_LOCALE_FORMATS = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd h:mm"}


@dataclass(frozen=True)
class Formatted:
    """A cell that is not text. `str` returns its displayed text."""

    value: Any
    number_format: str

    def __str__(self) -> str:
        if isinstance(self.value, bool):
            return str(self.value).upper()
        sections: list[list[str]] = [[]]
        for token in _TOKEN.findall(_LOCALE_FORMATS.get(self.number_format, self.number_format)):
            if token == ";":
                sections.append([])
            else:
                sections[-1].append(token)
        if isinstance(self.value, int | float):
            sign, tokens = _select_section(self.value, sections[:3])
            return (sign + _render_number(abs(self.value), tokens)).strip()
        return _render_datetime(self.value, sections[0]).strip()


def _render_literal(token: str) -> str:
    """Return the text that a format token displays. Padding (`_`, `*`) and bracketed codes display nothing."""
    if token.startswith("[$"):  # a currency symbol, then its locale
        return token[2:-1].partition("-")[0]
    return {'"': token[1:-1], "\\": token[1:], "_": "", "*": "", "[": ""}.get(token[0], token)


def _select_section(value: float, sections: list[list[str]]) -> tuple[str, list[str]]:
    """Return the sign prefix and the format section for `value`.

    Sections without conditions are for positive, negative and zero values.
    """
    sign = "-" if value < 0 else ""
    conditions = [_CONDITION.search("".join(tokens)) for tokens in sections]
    if any(conditions):
        for condition, tokens in zip(conditions, sections, strict=True):
            # The condition holds if its operator, such as "<=", contains the result "<", "=" or ">".
            if condition is None or _compare_values(value, float(condition[2])) in condition[1]:
                return sign, tokens
    elif value < 0 and len(sections) > 1:
        return "", sections[1]
    elif value == 0 and len(sections) > 2:
        return "", sections[2]
    return sign, sections[0]


def _compare_values(left: float, right: float) -> str:
    if left == right:
        return "="
    return "<" if left < right else ">"


def _render_number(value: float, tokens: list[str]) -> str:
    general_text = f"{value:.15g}"
    if not _find_placeholders(tokens):
        return "".join(
            general_text if token.lower() in ("general", "@") else _render_literal(token) for token in tokens
        )
    number = Decimal(general_text) * 100 ** tokens.count("%")
    if match := _FRACTION.fullmatch("".join(map(_render_literal, tokens)).strip()):
        return _render_fraction(Fraction(number), is_mixed=bool(match[1]), denominator_format=match[2])
    for index, token in enumerate(tokens):
        if token.lower() in ("e+", "e-"):
            return _render_scientific(number, tokens[:index], token, tokens[index + 1 :])
    return _render_fixed_point(number, tokens)


def _find_placeholders(tokens: list[str]) -> list[int]:
    """Return the indices of the digit placeholders (0, # and ?) in `tokens`."""
    return [index for index, token in enumerate(tokens) if token in _PLACEHOLDERS]


def _split_at_decimal_point(tokens: list[str]) -> tuple[list[str], list[str]]:
    index = tokens.index(".") if "." in tokens else len(tokens)
    return tokens[:index], tokens[index:]


def _render_fixed_point(number: Decimal, tokens: list[str]) -> str:
    last_index = max(_find_placeholders(tokens), default=0)
    suffix = "".join(tokens[last_index + 1 :])
    number /= 1000 ** (len(suffix) - len(suffix.lstrip(",")))  # each trailing comma scales by 1,000
    integer_tokens, decimal_tokens = _split_at_decimal_point([token for token in tokens if token != ","])
    precision = len(_find_placeholders(decimal_tokens))
    rounded = number.scaleb(precision).to_integral_value(ROUND_HALF_UP).scaleb(-precision)
    integer_digits, _, decimal_digits = f"{rounded:.{precision}f}".partition(".")
    integer_digits = integer_digits.lstrip("0").zfill(integer_tokens.count("0"))
    decimal_digits = decimal_digits.rstrip("0").ljust(decimal_tokens.count("0"), "0")
    if "," in tokens[:last_index]:
        integer_digits = re.sub(r"(\d{3})(?=\d)", r"\1,", integer_digits[::-1])[::-1]
    # Digits fill their placeholders outwards from the decimal point.
    integer_parts = _fill_placeholders(integer_tokens[::-1], integer_digits[::-1])
    return "".join(integer_parts[::-1] + _fill_placeholders(decimal_tokens, decimal_digits))


def _fill_placeholders(tokens: list[str], digits: str) -> list[str]:
    """Return the rendered tokens. Surplus digits follow the last placeholder."""
    indices = _find_placeholders(tokens)
    parts = [_render_literal(token) for token in tokens]
    for position, index in enumerate(indices):
        parts[index] = digits[position : position + 1]
    insert_index = max(indices, default=-1) + 1
    parts[insert_index:insert_index] = digits[len(indices) :]
    return parts


def _render_scientific(number: Decimal, mantissa_tokens: list[str], marker: str, exponent_tokens: list[str]) -> str:
    """Render `number` in scientific notation. `marker` is the format's exponent token, such as `E+`."""
    integer_tokens, decimal_tokens = _split_at_decimal_point(mantissa_tokens)
    exponent_step = max(len(_find_placeholders(integer_tokens)), 1)  # 3 in engineering notation
    digit_count = exponent_step + len(_find_placeholders(decimal_tokens))
    rounded = Decimal(f"{number:.{digit_count - 1}e}")
    exponent = rounded.adjusted() // exponent_step * exponent_step if number else 0
    exponent_sign = "-" if exponent < 0 else marker[1].strip("-")
    mantissa = _render_fixed_point(number.scaleb(-exponent), mantissa_tokens)
    return mantissa + marker[0] + exponent_sign + _render_fixed_point(Decimal(abs(exponent)), exponent_tokens)


def _render_fraction(number: Fraction, is_mixed: bool, denominator_format: str) -> str:
    if denominator_format.isdigit():
        denominator = int(denominator_format)
    else:
        denominator = number.limit_denominator(10 ** len(denominator_format) - 1).denominator
    numerator = round(number * denominator)
    integer_part, numerator = divmod(numerator, denominator) if is_mixed else (0, numerator)
    return f"{integer_part or ''} {numerator}/{denominator}" if numerator else str(integer_part)


def _convert_to_datetime(value: date | time | timedelta) -> datetime:
    if isinstance(value, timedelta):
        return _EPOCH + value
    if isinstance(value, time):
        return datetime.combine(_EPOCH, value)
    return value if isinstance(value, datetime) else datetime.combine(value, time())


def _render_datetime(value: date | time | timedelta, tokens: list[str]) -> str:
    timestamp = _convert_to_datetime(value)
    codes = [token.lower() for token in tokens]
    hour = (timestamp.hour + 11) % 12 + 1 if "am/pm" in codes else timestamp.hour
    field_values = {"y": timestamp.year, "m": timestamp.month, "d": timestamp.day, "h": hour, "s": timestamp.second}
    letters = {index: code.strip("[")[0] for index, code in enumerate(codes) if _DATE_FIELD.fullmatch(code)}
    subsecond_digits = iter(f"{timestamp.microsecond:06}")
    parts = [next(subsecond_digits, "0") if token == "0" else _render_literal(token) for token in tokens]
    padded_letters = ["", *letters.values(), ""]
    for position, (index, letter) in enumerate(letters.items()):
        number = field_values[letter]
        if codes[index].startswith("["):  # elapsed time
            number = int((timestamp - _EPOCH).total_seconds() // {"h": 3600, "m": 60}.get(letter, 1))
        elif letter == "m" and (padded_letters[position] == "h" or padded_letters[position + 2] == "s"):
            number = timestamp.minute  # m is the minute after an hour or before a second, and otherwise the month
        parts[index] = str(number).zfill(len(codes[index].strip("[]")))
    for index, code in enumerate(codes):
        if code in _STRFTIME_CODES:
            parts[index] = timestamp.strftime(_STRFTIME_CODES[code])
    return "".join(parts)
