"""The base of every section of a plan. Each layer defines its own section; `plan` puts them together."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt


class Settings(BaseModel):
    """An immutable section of a plan. Unknown keys, infinity and NaN are rejected."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


def _as_pair(value: Any) -> Any:
    if isinstance(value, int):
        return value, value
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"\s*(\d+)\s*(?:[x\u00d7,]\s*(\d+)\s*)?", value, re.IGNORECASE)
    if match is None:
        raise ValueError("a size is N or HxW, height first, such as 512 or 512x768")
    return int(match[1]), int(match[2] or match[1])


SizeSetting = Annotated[tuple[PositiveInt, PositiveInt], BeforeValidator(_as_pair)]
"""(height, width), given as N, "HxW" or a pair."""

Share = Annotated[float, Field(ge=0, le=1)]
