"""The backbones that the commands know. To add one, write its `Recipe` and name it in `MODELS`."""

from typing import Any

from fastdil.choices import check_choice
from fastdil.workflow.models.asformer import ASFormer
from fastdil.workflow.models.asrf import ASRF, Boundaries
from fastdil.workflow.models.mstcn import MSTCN, MSTCN2, SSTCN, SharedMSTCN2
from fastdil.workflow.models.recipe import Recipe
from fastdil.workflow.reporting import InputError
from fastdil.workflow.runs.settings import Settings, architecture_fields, option

MODELS: dict[str, type[Recipe]] = {
    "ms-tcn": MSTCN,
    "ss-tcn": SSTCN,
    "ms-tcn++": MSTCN2,
    "ms-tcn++sh": SharedMSTCN2,
    "asformer": ASFormer,
    "asrf": ASRF,
}


def recipe_class(model: str) -> type[Recipe]:
    check_choice("--model", model, list(MODELS), InputError)
    return MODELS[model]


def recipe_for(settings: Settings) -> Recipe:
    recipe = recipe_class(settings.model)(settings)
    recipe = Boundaries(settings, recipe) if settings.boundaries else recipe
    recipe.check()
    return recipe


def settings_for(model: str = Settings.model, **options: Any) -> Settings:
    """The model's official settings, changed by `options`. One that the model does not have is refused."""
    recipe = recipe_class(model)
    usual: dict[str, Any] = vars(Settings()) | recipe.defaults | {"model": model}
    usual |= {name: (usual | options)[leader] for name, leader in recipe.follows.items()}
    settings = Settings(**usual | options)
    for name in architecture_fields():
        if name not in recipe.takes and getattr(settings, name) != usual[name]:
            raise InputError(f"{option(name)} does not apply to --model {model}")
    return recipe_for(settings).settings
