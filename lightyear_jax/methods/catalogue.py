"""The built-in methods, by name."""

from lightyear_jax.methods.afa import Afa
from lightyear_jax.methods.asmr import Asmr
from lightyear_jax.methods.balance import Balance
from lightyear_jax.methods.cfl import Cfl
from lightyear_jax.methods.controls import Local, Oracle
from lightyear_jax.methods.dfedavg import DFedAvg, DFedAvgM
from lightyear_jax.methods.dfedsam import DFedSam
from lightyear_jax.methods.dispfl import DisPfl
from lightyear_jax.methods.ditto import Ditto
from lightyear_jax.methods.dpsgd import DPsgd
from lightyear_jax.methods.elastic import Elastic
from lightyear_jax.methods.fedavg import FedAvg, FedAvgM
from lightyear_jax.methods.feddyn import FedDyn
from lightyear_jax.methods.fedprox import FedProx
from lightyear_jax.methods.fedvg import FedVg
from lightyear_jax.methods.krum import Krum
from lightyear_jax.methods.lightyear import Lightyear
from lightyear_jax.methods.lightyear_guarded import LightyearGuarded
from lightyear_jax.methods.median import Median, TrimmedMean
from lightyear_jax.methods.ntk_dfl import NtkDfl
from lightyear_jax.methods.ntk_fl import NtkFl
from lightyear_jax.methods.rule import Rule
from lightyear_jax.methods.scaffold import Scaffold
from lightyear_jax.methods.scclip import ScClip

METHODS: dict[str, type[Rule]] = {
    "lightyear": Lightyear,
    "lightyear_guarded": LightyearGuarded,
    "local": Local,
    "oracle": Oracle,
    "dfedavg": DFedAvg,
    "dfedavgm": DFedAvgM,
    "dpsgd": DPsgd,
    "dfedsam": DFedSam,
    "dispfl": DisPfl,
    "balance": Balance,
    "scclip": ScClip,
    "ntk_dfl": NtkDfl,
    "ntk_fl": NtkFl,
    "fedavg": FedAvg,
    "fedavgm": FedAvgM,
    "fedprox": FedProx,
    "scaffold": Scaffold,
    "feddyn": FedDyn,
    "elastic": Elastic,
    "fedvg": FedVg,
    "ditto": Ditto,
    "krum": Krum,
    "afa": Afa,
    "asmr": Asmr,
    "cfl": Cfl,
    "median": Median,
    "trimmed_mean": TrimmedMean,
}
