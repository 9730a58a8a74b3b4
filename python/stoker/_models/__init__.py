"""Python models of the C functions that call back into Python.

The tracer inlines a model in place of the function that it stands for, and so sees every comparison, key
function and override on the way. Models are only ever interpreted, never run. Their globals get no guards, so
they may name only builtins, C objects and each other.
"""

# ruff: noqa: F401

import importlib
import pkgutil

from stoker._models.base import MODELS as MODELS
from stoker._models.base import PRIMITIVES as PRIMITIVES

# The interpreter looks these up by name.
from stoker._models.base import returned
from stoker._models.control import higher_order, unchanged_call
from stoker._models.dicts import mapping_items
from stoker._models.flex import flex_between_graphs, is_on_cpu
from stoker._models.gradients import copied_deeply, push_forward, reduced, run_backward, seeds_for, transform_gradients
from stoker._models.iteration import iterate_by_index
from stoker._models.operators import apply_attrgetter, apply_itemgetter, apply_methodcaller
from stoker._models.optimizers import step_count, unfused, unstacked, without_branches
from stoker._models.patterns import match_class, match_keys
from stoker._models.sequences import search
from stoker._models.sparse import sparse_bags, sparse_product
from stoker._models.subclasses import (
    call_checkpointed,
    dispatch,
    facts_of_mesh,
    is_saved,
    no_contexts,
    policy_of,
    selective_contexts,
)
from stoker._models.tensors import call_region, run_backward_of, run_forward, switched_attention
from stoker._models.text import format_part

# Importing a module registers its models.
NAMESPACES = [vars(importlib.import_module(f"{__name__}.{module.name}")) for module in pkgutil.iter_modules(__path__)]
