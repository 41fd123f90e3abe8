"""The backbones that the commands know. To add one, write its `Recipe` and name it in `MODELS`."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # recipes load torch, which `eval` and `--help` do without
    from fastdil.workflow.models.recipe import Recipe
    from fastdil.workflow.runs.settings import Settings

MODELS = {
    "ms-tcn": "mstcn:MSTCN",
    "ss-tcn": "mstcn:MSTCN",
    "ms-tcn++": "mstcn:MSTCN2",
    "ms-tcn++sh": "mstcn:MSTCN2",
    "asformer": "asformer:ASFormer",
    "asrf": "asrf:ASRF",
}


def recipe_class(model: str) -> type["Recipe"]:
    return resolve_name(f"{__name__}.{MODELS[model]}")


def recipe_for(settings: "Settings") -> "Recipe":
    recipe = recipe_class(settings.model)(settings)
    return (
        resolve_name(f"{__name__}.asrf:WithBoundaries")(settings, recipe) if settings.boundaries else recipe
    )
