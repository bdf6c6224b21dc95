"""A `finetune` that is small enough to train in a test."""

from msgspec.structs import replace

from ovd_trainer.recipe import load_recipe

SMALL = [
    "model={width: 32, crops: 6}",
    "augment={short_sides: [96], max_side: 96, kept_views: 1}",
    "test={short_side: 96, max_side: 96}",
    "optimizer.warmup_steps=5",
    "run={workers: 0, precision: float32}",
]


def owl_recipe(folder, *overrides):
    return load_recipe("finetune", [f"model.pretrained={folder}", *SMALL, *overrides])


def only(names, records):
    """The records with the objects of these classes alone."""
    return [
        replace(each, objects=[item for item in each.objects if item.names[0] in names]) for each in records
    ]
