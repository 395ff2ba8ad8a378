"""All that writing a method takes, and the built-in methods, which import nothing else."""

from lightyear_jax.compute.coding import largest, sparse_bits
from lightyear_jax.compute.lapack import spectral_norm
from lightyear_jax.compute.samples import Samples
from lightyear_jax.core import keys, trees
from lightyear_jax.core.options import option, resolved, same_as
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.links.traffic import payload
from lightyear_jax.methods.rounds.algorithm import Algorithm, Start
from lightyear_jax.methods.rounds.client import Client, Trained
from lightyear_jax.methods.rounds.cohort import Cohort
from lightyear_jax.methods.rounds.federation import Federation
from lightyear_jax.methods.rounds.inbox import Inbox, Peer, Scorer
from lightyear_jax.methods.rounds.method import Info, Method, State
from lightyear_jax.methods.rounds.needs import Facts, Needs
from lightyear_jax.methods.rounds.peer_round import PeerRound
from lightyear_jax.methods.rounds.pooling import Pooled, Pooling
from lightyear_jax.methods.rounds.server_round import ServerRound
from lightyear_jax.methods.rounds.timing import Effort
from lightyear_jax.methods.rules import PeerRule, ServerRule
from lightyear_jax.methods.selection import Candidates, Oort, PowerOfChoice, Selection
from lightyear_jax.models.adapter import Model
from lightyear_jax.training.losses import proximal
from lightyear_jax.training.paired import Rise
from lightyear_jax.training.trainer import Trainer

# isort: split
# These are bases of some of the methods below.
from lightyear_jax.methods.ntk.kernel_method import KernelMethod
from lightyear_jax.methods.server.averaging import AveragingRule
from lightyear_jax.methods.server.median import (
    CenteredClipping,
    GeometricMedian,
    Median,
    TrimmedMean,
)

# isort: split
from lightyear_jax.methods.ntk.ntk_dfl import NtkDfl
from lightyear_jax.methods.ntk.ntk_fl import NtkFl
from lightyear_jax.methods.peer.ad_psgd import AdPsgd
from lightyear_jax.methods.peer.dfedavg import DFedAvg, DFedAvgM
from lightyear_jax.methods.peer.dfedsam import DFedSam
from lightyear_jax.methods.peer.dispfl import DisPfl
from lightyear_jax.methods.peer.dpsgd import DPsgd
from lightyear_jax.methods.peer.fedfomo import FedFomo
from lightyear_jax.methods.peer.lightyear import Lightyear, Local, Oracle
from lightyear_jax.methods.peer.lightyear_guarded import LightyearGuarded
from lightyear_jax.methods.peer.lightyear_shielded import LightyearShielded
from lightyear_jax.methods.peer.nearby import Balance, CsPlus, ScClip, Ubar
from lightyear_jax.methods.peer.tracking import GradientTracking, QgMomentum
from lightyear_jax.methods.server.afa import Afa
from lightyear_jax.methods.server.asmr import Asmr
from lightyear_jax.methods.server.asynchronous import FedAsync, FedBuff
from lightyear_jax.methods.server.cfl import Cfl
from lightyear_jax.methods.server.ditto import Ditto
from lightyear_jax.methods.server.elastic import Elastic
from lightyear_jax.methods.server.fed3r import Fed3R
from lightyear_jax.methods.server.fedavg import FedAdam, FedAvg, FedAvgM, FedProx, FedVg, FedYogi
from lightyear_jax.methods.server.feddyn import FedDyn
from lightyear_jax.methods.server.fednova import FedNova
from lightyear_jax.methods.server.finetune import FineTune
from lightyear_jax.methods.server.flame import Flame
from lightyear_jax.methods.server.fltrust import FlTrust
from lightyear_jax.methods.server.krum import Bulyan, Krum, MultiKrum
from lightyear_jax.methods.server.personal_layers import FedBn, FedPer, FedRep
from lightyear_jax.methods.server.scaffold import Scaffold

__all__ = [
    "AdPsgd",
    "Afa",
    "Algorithm",
    "Asmr",
    "AveragingRule",
    "Balance",
    "Bulyan",
    "Candidates",
    "CenteredClipping",
    "Cfl",
    "Client",
    "Cohort",
    "CsPlus",
    "DFedAvg",
    "DFedAvgM",
    "DFedSam",
    "DPsgd",
    "DisPfl",
    "Ditto",
    "Effort",
    "Elastic",
    "Facts",
    "Fed3R",
    "FedAdam",
    "FedAsync",
    "FedAvg",
    "FedAvgM",
    "FedBn",
    "FedBuff",
    "FedDyn",
    "FedFomo",
    "FedNova",
    "FedPer",
    "FedProx",
    "FedRep",
    "FedVg",
    "FedYogi",
    "Federation",
    "FineTune",
    "FlTrust",
    "Flame",
    "GeometricMedian",
    "GradientTracking",
    "Inbox",
    "Info",
    "KernelMethod",
    "Krum",
    "Lightyear",
    "LightyearGuarded",
    "LightyearShielded",
    "Local",
    "Median",
    "Method",
    "Model",
    "MultiKrum",
    "Needs",
    "NtkDfl",
    "NtkFl",
    "Oort",
    "Oracle",
    "Peer",
    "PeerRound",
    "PeerRule",
    "Pooled",
    "Pooling",
    "PowerOfChoice",
    "QgMomentum",
    "Rise",
    "Samples",
    "ScClip",
    "Scaffold",
    "Scorer",
    "Selection",
    "ServerRound",
    "ServerRule",
    "Start",
    "State",
    "Trained",
    "Trainer",
    "Tree",
    "TrimmedMean",
    "Ubar",
    "Variables",
    "keys",
    "largest",
    "option",
    "payload",
    "proximal",
    "resolved",
    "same_as",
    "sparse_bits",
    "spectral_norm",
    "trees",
]
