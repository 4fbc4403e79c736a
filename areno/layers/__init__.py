"""Fused forwards, one role each. A plugin says which class of module plays which role."""

from areno.layers.attention import Attention, RotaryAttention
from areno.layers.decoder import PreNormDecoder
from areno.layers.delta_net import GatedDeltaNet
from areno.layers.experts import Experts
from areno.layers.head import Head
from areno.layers.hyper_connection import HyperConnection, HyperDecoder, HyperHead, MeanHead
from areno.layers.latent_attention import LatentAttention
from areno.layers.mlp import MLP, GatedMLP
from areno.layers.norm import RMSNorm
from areno.layers.role import Role
from areno.layers.sandwich import SandwichDecoder
from areno.layers.shared_attention import SharedAttention
from areno.layers.short_convolution import ShortConvolution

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
