"""Fused forwards, one role each. A plugin says which class of module plays which role."""

from areno.layers.attention.latent import LatentAttention
from areno.layers.attention.roles import Attention, RotaryAttention
from areno.layers.attention.shared import SharedAttention
from areno.layers.decoder import PreNormDecoder
from areno.layers.experts import Experts
from areno.layers.head import Head
from areno.layers.mixers.delta_net import GatedDeltaNet
from areno.layers.mixers.short_convolution import ShortConvolution
from areno.layers.mlp import MLP, GatedMLP
from areno.layers.norm import RMSNorm
from areno.layers.role import Role
from areno.layers.sandwich import SandwichDecoder
from areno.layers.streams.hyper_connection import HyperConnection, HyperDecoder, HyperHead, MeanHead

__all__ = [
    "MLP",
    "Attention",
    "Experts",
    "GatedDeltaNet",
    "GatedMLP",
    "Head",
    "HyperConnection",
    "HyperDecoder",
    "HyperHead",
    "LatentAttention",
    "MeanHead",
    "PreNormDecoder",
    "RMSNorm",
    "Role",
    "RotaryAttention",
    "SandwichDecoder",
    "SharedAttention",
    "ShortConvolution",
]
