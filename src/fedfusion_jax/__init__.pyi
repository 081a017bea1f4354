from . import (
    aggregators as aggregators,
    attacks as attacks,
    augment as augment,
    clients as clients,
    fusion as fusion,
    models as models,
    samplers as samplers,
    servers as servers,
    timing as timing,
    uplinks as uplinks,
)
from .algorithms.asynchronous import fedasync as fedasync, fedbuff as fedbuff
from .algorithms.auto import fedfusion_auto as fedfusion_auto, fedfusion_plus as fedfusion_plus
from .algorithms.baselines import (
    fedadam as fedadam,
    fedavg as fedavg,
    fedavgm as fedavgm,
    fedbn as fedbn,
    fednova as fednova,
    fedprox as fedprox,
    fedyogi as fedyogi,
    krum as krum,
    median as median,
    scaffold as scaffold,
    trimmed_mean as trimmed_mean,
)
from .algorithms.fused import fedfusion as fedfusion
from .algorithms.lora import fedex_lora as fedex_lora, ffa_lora as ffa_lora
from .algorithms.personal import (
    apfl as apfl,
    ditto as ditto,
    fedfusion_personal as fedfusion_personal,
    fedper as fedper,
    fedrep as fedrep,
    finetune as finetune,
    ifca as ifca,
)
from .algorithms.private import dp_fedavg as dp_fedavg
from .algorithms.references import centralized as centralized, local as local, oracle as oracle
from .clients.hooks import ClientRule as ClientRule
from .core.federation import FederatedData as FederatedData
from .core.profiles import Profiles as Profiles
from .data import (
    Dataset as Dataset,
    federate as federate,
    from_arrays as from_arrays,
    load as load,
    partition as partition,
)
from .engine.states import load_state as load_state, save_state as save_state
from .engine.trained import load_model as load_model
from .errors import InputError as InputError, InputWarning as InputWarning
from .evaluation.scoring import evaluate as evaluate, evaluate_clients as evaluate_clients
from .integrations import fuse as fuse
from .integrations.huggingface.transformers import load_pretrained as load_pretrained
from .integrations.pretrained import read_variables as read_variables
from .models.adapter import adapt as adapt
from .models.lora import lora as lora
from .round.algorithm import Algorithm as Algorithm
from .round.first_state import init as init
from .round.placement import Placement as Placement
from .round.play import make_round as make_round
from .round.stages import (
    Aggregate as Aggregate,
    Aggregator as Aggregator,
    Calibration as Calibration,
    Client as Client,
    Memory as Memory,
    Message as Message,
    Sampler as Sampler,
    Selection as Selection,
    Server as Server,
    SumAggregator as SumAggregator,
    Uplink as Uplink,
)
from .round.state import History as History, Info as Info, State as State
from .round.views import Cohort as Cohort
from .simulation.scan import simulate as simulate
from .tasks import Metric as Metric
from .tuning.declared import tunable as tunable
from .tuning.tuner import tune as tune

__version__: str
