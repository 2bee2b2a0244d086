"""Naming conventions, as data: what a module's name, its class or a config key says of its job.

Names are compared as ``word`` spells them. A ``*`` at either end of a pattern stands for anything.
"""

from functools import lru_cache


@lru_cache(maxsize=4096)
def word(name: str) -> str:
    """Lower case, without underscores or a trailing number: ``Conv_2`` is ``conv``."""
    return name.lower().replace("_", "").rstrip("0123456789-")


class Words:
    """A set of patterns, separated by spaces."""

    def __init__(self, patterns: str) -> None:
        listed = patterns.split()
        self._exact = {p for p in listed if "*" not in p}
        self._starts = tuple(p[:-1] for p in listed if p[0] != "*" == p[-1])
        self._ends = tuple(p[1:] for p in listed if p[0] == "*" != p[-1])
        self._inside = [p[1:-1] for p in listed if p[0] == "*" == p[-1]]
        self._seen: dict[str, bool] = {}

    def __contains__(self, name: str) -> bool:
        if name not in self._seen:
            if len(self._seen) > 4096:
                self._seen.clear()
            at_an_end = (
                name in self._exact or name.startswith(self._starts) or name.endswith(self._ends)
            )
            self._seen[name] = at_an_end or any(part in name for part in self._inside)
        return self._seen[name]


# Path segments, exactly as they are spelled

#: Added by DataParallel and its kin, torch.compile, checkpointing and PEFT.
WRAPPERS = frozenset(
    {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "base_layer"}
)
#: Subtrees that hold no layers.
NO_LAYERS = frozenset({"parametrizations", "lora_dropout", "lora_magnitude_vector"})

# A module's own tensors

WEIGHT = ("weight", "kernel", "W", "w", "embedding")
#: Frameworks that use this name store (in, out).
INPUTS_FIRST_WEIGHT = "kernel"
BIAS = ("bias", "b")
GAIN = ("weight", "gamma", "scale", "g", "gain", "a_2", "alpha")
SHIFT = ("bias", "beta", "b", "b_2")
RUNNING_MEAN = ("running_mean", "moving_mean")
#: Only a convolution that standardizes its weight has one.
STANDARDIZED_GAIN = "gain"
#: ``nn.MultiheadAttention`` holds these as plain tensors. Each is given the name of a module.
PACKED_ATTENTION = {"in_proj_weight": "qkv", **{f"{k}_proj_weight": f"{k}_proj" for k in "qkv"}}
BRANCH_SCALE = Words("gamma layerscale* ls lambda resweight alpha skipinitgain *reszero*")
POSITION_TABLE = Words("pe pos wpe posemb* position* *positions *posembed* posenc* *tokentype*")
STATE_SPACE_DECAY = "A_log"
#: Attention with one of these normalizes queries and keys, and its block norms the branch's end.
COSINE_ATTENTION = "logit_scale"

# Classes

LINEAR_CLASS = Words("*linear* dense")
#: ``Conv1D`` with a capital D and a matrix for a weight is a linear layer that stores (in, out).
INPUTS_FIRST_CLASS = "Conv1D"
TRANSPOSED = Words("*convtranspose* *transposedconv* deconv* upconv* convt tconv")
STANDARDIZED_CLASS = Words("*stdconv* wsconv* *standardizedconv*")
SCALED_CLASS = Words("scaled*")
NORM_KINDS = {
    "batch": Words("*batchnorm* bn* *bn"),
    "instance": Words("*instancenorm*"),
    "group": Words("*groupnorm* gn"),
    "rms": Words("*rms*"),
    "layer": Words("*layernorm* ln*"),
}
SEQUENCE_CLASS = Words("*sequential* *normactivation")
RESIDUAL_CLASS = Words(
    "*resid* res resblock* resnetblock* resnetbasiclayer *resblock basicblock *bottleneck* *mbconv*"
)

# Modules, by name or by class

NORM = Words("*norm* ln* bn* *bn gn *ln")
EMBEDDING = Words("*emb* wte wpe tok* shared pos position* lut")
NOT_A_TABLE = Words("*proj* *mapping* *linear* patch* unembed* embedout *head")
#: A layer of this name maps the input into the model's width, and feeds no activation.
PROJECTION = Words(
    "*emb* convproj inputproj* inproj *projection projectin projectout reduction convpwl"
)
DROPOUT = Words("*drop* stochasticdepth")
#: A child of one of these names is only found in a residual block.
BESIDE_A_SKIP = Words("droppath stochasticdepth dropconnect fn adaln* shortcut skip* downsample")
#: Has a gain and a shift, but adds its input to the result, so zeros make it an identity.
STARTS_AS_IDENTITY = Words("grn globalresponsenorm")
UPSAMPLING = Words("up upsampl* upscore*")
#: A layer of this name does the job that its parent's name says.
ONLY_LAYER = Words("proj conv")
MAX_POOL = Words("*maxpool* pool")
MEAN_POOL = Words("*avgpool* *averagepool*")
GLOBAL_POOL = Words("*adaptive* global* gap avgpool")
PIXEL_SHUFFLE = Words("*pixelshuffle shuffle")
#: Parameterless, and no activation.
PASSIVE = Words(
    "identity *flatten* *permute* *pad* *upsampl* *softmax* *loss* criterion *rearrange* "
    "*reshape* view *rotary* rope aa *blur* *shuffle* *sequential* module* *pool* *norm* "
    "*transpose* *metric* *accuracy* shortcut downsample se attn attnlast ls layerscale* "
    "prelogits *embed* *quant*"
)
ANY_ACTIVATION = Words("act* *act *activation* *actfn nonlin* after")
#: The first that matches, so ``leakyrelu`` comes before ``relu``.
ACTIVATIONS = {
    "leaky_relu": Words("*leaky* lrelu*"),
    "prelu": Words("prelu*"),
    "gelu": Words("*gelu* geglu"),
    "relu": Words("*relu* reglu"),
    "hardswish": Words("*hardswish* hswish"),
    "hardsigmoid": Words("*hardsigmoid* hsigmoid"),
    "hardtanh": Words("hardtanh"),
    "logsigmoid": Words("logsigmoid"),
    "silu": Words("*silu* *swish* swiglu"),
    "mish": Words("mish*"),
    "selu": Words("selu"),
    "celu": Words("celu"),
    "elu": Words("elu"),
    "softplus": Words("softplus"),
    "softsign": Words("softsign"),
    "tanh": Words("tanh*"),
    "sigmoid": Words("sigmoid*"),
    "sin": Words("sin sine"),
}
#: Attributes that hold an activation's parameters, in order.
ACTIVATION_PARAMS = {
    "leaky_relu": ("negative_slope",),
    "prelu": ("slope",),
    "elu": ("alpha",),
    "celu": ("alpha",),
    "softplus": ("beta",),
    "hardtanh": ("min_val", "max_val"),
}
#: Modules whose layer feeds a fixed activation, whatever the rest of the model uses.
FIXED_ACTIVATION = {"pooler": "tanh", "prelogits": "tanh"}

# Attention

QUERY = Words("q wq query* qproj qlin* toq linearq fcq projq wqs")
KEY = Words("k wk key* kproj klin* tok lineark fck projk wks")
VALUE = Words("v wv value* vproj vlin* tov linearv fcv projv wvs")
KEY_VALUE = Words("kv wkv kvproj tokv keyvalue")
FUSED_QKV = Words("*qkv* querykeyvalue cattn wpack")
#: These name a fused matrix only within a module that is named as attention.
FUSED_IN_ATTENTION = Words("inproj")
ATTENTION = Words("*attn* *attention* mha sa")
ATTENTION_OUTPUT = Words(
    "o wo oproj out* proj cproj dense toout linearout fco fc projection projout"
)
CROSS_ATTENTION = Words("cross* encoderattn encdec* multiheadattn srcattn")
ATTENTION_INPUTS = (QUERY, KEY, VALUE, KEY_VALUE, FUSED_QKV, FUSED_IN_ATTENTION)
HEAD_NORM = Words("qnorm knorm qlayernorm klayernorm normq normk querynorm keynorm")
INNER_NORM = Words("inner* *subnorm subln ffnlayernorm ffnln")
#: A table with a column for each head. Beside single-letter projections, logits go unscaled.
BUCKET_BIAS = "relative_attention_bias"
PRE_NORM = Words("input* *before pre* ln attnnorm attentionnorm")
FINAL_NORM = Words("final* lnf normf")

# Feed-forwards, mixtures and other blocks

GATE = Words("gate gateproj *gate")
GATED_INPUT = Words("w gate* up* wi")
STATE_SPACE_LAYERS = ("in_proj", "conv1d", "x_proj", "dt_proj", "out_proj")
STEP_SIZE = Words("dtproj dtprojs")
STEP_BIAS = ".dt_bias"
EXPERTS = Words("experts localexperts")
ROUTER = Words("gate router* gating wg")
MODULATION = Words("adaln* *modulation")
SHORTCUT = Words("downsample shortcut* skip* *shortcut identity residualconv resconv downsampler")
SQUEEZE_EXCITE = Words("se semodule seblock selayer *squeezeexcit* *squeezeandexcit*")
EXCITE_LAYER = Words("fc convreduce convexpand")
#: Lists whose entries do not feed each other.
SIDE_BY_SIDE = Words("*heads classifiers zeroconvs controlnetdownblocks lateral* innerblocks")
PARALLEL = Words("branch* path* tower*")
#: A copy of the network, or one of several networks. None continues the one before it.
OWN_NETWORK = Words(
    "ema ema* modelema *netema gema teacher* target* momentum* *target discriminator critic* "
    "netd visionmodel textmodel aux*"
)

#: Where a file has lost the order, modules sort by the first of these that they match.
ORDER = (
    (9, Words("lmhead embedout head heads classifier cls *logits projout score* ctc*")),
    (8, Words("pooler final* last* prelogits convhead neck *predictions postlayernorm")),
    (1, Words("pos position* wpe embedpositions posembed* posconv*")),
    (0, Words("*emb* wte stem* *stem input* shared convproj featureextractor tok* first* inc")),
    (1, Words("featureprojection prelayrnorm prelayernorm lnpre normpre projectin")),
    (2, Words("encoder* enc down downs downblock* backbone features squeeze *reduce")),
    (6, Words("decoder* dec up ups upblock* after out output* fc projectout downproj wo")),
)
USUAL_ORDER, NORM_ORDER = 4, 7

# Attributes of a module, and keys of a config

_CONFIG_KEYS = ("hidden_activation", "hidden_act", "activation_function", "dense_act_fn")
_MODULE_KEYS = ("activation", "activation_fn", "act_fn", "act", "nonlinearity")
ACTIVATION_KEYS = (*_CONFIG_KEYS, "feed_forward_proj", *_MODULE_KEYS)
HEAD_SIZE_KEYS = ("head_dim", "d_kv", "attention_head_size", "head_size", "dim_head")
HEAD_COUNT_KEYS = ("num_heads", "num_attention_heads", "n_head", "n_heads", "nhead", "heads")
NORM_FIRST_KEYS = ("norm_first", "do_layer_norm_before", "do_stable_layer_norm", "normalize_before")
OFFSET_NORM_KEYS = ("add_unit_offset", "zero_centered_gamma", "layernorm_zero_centered_gamma")
EPS_KEYS = ("eps", "variance_epsilon", "layer_norm_eps", "rms_norm_eps", "layer_norm_epsilon")
#: Only configs of attention with unscaled logits have this key.
UNSCALED_LOGITS_KEY = "relative_attention_num_buckets"
EMBEDDING_SCALE_KEYS = ("embed_scale", "scalar_embed_scale")
#: Endings of ``architectures`` whose head a file leaves out when it is tied.
LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForMaskedLM")


def activation(name: str) -> str | None:
    """The activation that a class, a module or a config's value names."""
    if name.lower().rstrip("_").endswith("relu6"):
        return "relu6"
    return next((key for key, words in ACTIVATIONS.items() if word(name) in words), None)
