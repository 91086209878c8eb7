"""The settings of a run: their declaration, serialization and validation."""

from tfa_ppo.training.config.settings import SETTINGS as SETTINGS
from tfa_ppo.training.config.settings import PPOConfig as PPOConfig
from tfa_ppo.training.config.settings import ResolvedConfig as ResolvedConfig
from tfa_ppo.training.config.settings import convert as convert
from tfa_ppo.training.config.settings import parse as parse
