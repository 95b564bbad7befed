"""A lock-step batch generator with pluggable components, modeled on Meta's Chameleon."""

from forerun.stepwise.adapters import ForerunAdapter, ModelAdapter
from forerun.stepwise.alignment import AlignLeft, Alignment, AlignRight
from forerun.stepwise.generator import Generator, Token, run_generation
from forerun.stepwise.guidance import BranchGuidance, Guidance
from forerun.stepwise.rules import Allow, Columns, Disallow, Trigger
from forerun.stepwise.selection import Argmax, Multinomial, Replicated, TopP
from forerun.stepwise.stops import MaxLength, StopOnEOS

__all__ = [
    "AlignLeft",
    "AlignRight",
    "Alignment",
    "Allow",
    "Argmax",
    "BranchGuidance",
    "Columns",
    "Disallow",
    "ForerunAdapter",
    "Generator",
    "Guidance",
    "MaxLength",
    "ModelAdapter",
    "Multinomial",
    "Replicated",
    "StopOnEOS",
    "Token",
    "TopP",
    "Trigger",
    "run_generation",
]
