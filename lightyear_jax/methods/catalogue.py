"""The built-in methods, by name."""

from lightyear_jax.methods.ntk.ntk_dfl import NtkDfl
from lightyear_jax.methods.ntk.ntk_fl import NtkFl
from lightyear_jax.methods.peer.balance import Balance
from lightyear_jax.methods.peer.cs_plus import CsPlus
from lightyear_jax.methods.peer.dfedavg import DFedAvg
from lightyear_jax.methods.peer.dfedavgm import DFedAvgM
from lightyear_jax.methods.peer.dfedsam import DFedSam
from lightyear_jax.methods.peer.dispfl import DisPfl
from lightyear_jax.methods.peer.dpsgd import DPsgd
from lightyear_jax.methods.peer.fedfomo import FedFomo
from lightyear_jax.methods.peer.gradient_tracking import GradientTracking
from lightyear_jax.methods.peer.lightyear import Lightyear
from lightyear_jax.methods.peer.lightyear_guarded import LightyearGuarded
from lightyear_jax.methods.peer.lightyear_shielded import LightyearShielded
from lightyear_jax.methods.peer.local import Local
from lightyear_jax.methods.peer.oracle import Oracle
from lightyear_jax.methods.peer.qg_momentum import QgMomentum
from lightyear_jax.methods.peer.scclip import ScClip
from lightyear_jax.methods.peer.ubar import Ubar
from lightyear_jax.methods.rounds.rule import Rule
from lightyear_jax.methods.server.afa import Afa
from lightyear_jax.methods.server.asmr import Asmr
from lightyear_jax.methods.server.bulyan import Bulyan
from lightyear_jax.methods.server.centered_clipping import CenteredClipping
from lightyear_jax.methods.server.cfl import Cfl
from lightyear_jax.methods.server.ditto import Ditto
from lightyear_jax.methods.server.elastic import Elastic
from lightyear_jax.methods.server.fedadam import FedAdam
from lightyear_jax.methods.server.fedavg import FedAvg
from lightyear_jax.methods.server.fedavgm import FedAvgM
from lightyear_jax.methods.server.fedbn import FedBn
from lightyear_jax.methods.server.feddyn import FedDyn
from lightyear_jax.methods.server.fedper import FedPer
from lightyear_jax.methods.server.fedprox import FedProx
from lightyear_jax.methods.server.fedrep import FedRep
from lightyear_jax.methods.server.fedvg import FedVg
from lightyear_jax.methods.server.fedyogi import FedYogi
from lightyear_jax.methods.server.finetune import FineTune
from lightyear_jax.methods.server.flame import Flame
from lightyear_jax.methods.server.fltrust import FlTrust
from lightyear_jax.methods.server.geometric_median import GeometricMedian
from lightyear_jax.methods.server.krum import Krum
from lightyear_jax.methods.server.median import Median
from lightyear_jax.methods.server.multi_krum import MultiKrum
from lightyear_jax.methods.server.scaffold import Scaffold
from lightyear_jax.methods.server.trimmed_mean import TrimmedMean

DEFAULT = "lightyear"
METHODS: dict[str, type[Rule]] = {
    "lightyear": Lightyear,
    "lightyear_guarded": LightyearGuarded,
    "lightyear_shielded": LightyearShielded,
    "local": Local,
    "oracle": Oracle,
    "dfedavg": DFedAvg,
    "dfedavgm": DFedAvgM,
    "dpsgd": DPsgd,
    "dfedsam": DFedSam,
    "gradient_tracking": GradientTracking,
    "qg_momentum": QgMomentum,
    "dispfl": DisPfl,
    "fedfomo": FedFomo,
    "balance": Balance,
    "scclip": ScClip,
    "ubar": Ubar,
    "cs_plus": CsPlus,
    "ntk_dfl": NtkDfl,
    "ntk_fl": NtkFl,
    "fedavg": FedAvg,
    "fedavgm": FedAvgM,
    "fedadam": FedAdam,
    "fedyogi": FedYogi,
    "fedprox": FedProx,
    "scaffold": Scaffold,
    "feddyn": FedDyn,
    "elastic": Elastic,
    "fedvg": FedVg,
    "ditto": Ditto,
    "fedper": FedPer,
    "fedrep": FedRep,
    "fedbn": FedBn,
    "finetune": FineTune,
    "krum": Krum,
    "afa": Afa,
    "asmr": Asmr,
    "cfl": Cfl,
    "median": Median,
    "trimmed_mean": TrimmedMean,
    "multi_krum": MultiKrum,
    "bulyan": Bulyan,
    "geometric_median": GeometricMedian,
    "centered_clipping": CenteredClipping,
    "fltrust": FlTrust,
    "flame": Flame,
}
