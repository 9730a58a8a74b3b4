"""Model code that was not written for stoker, shrunk and with random weights. None is in the conformance suites."""

import functools

import torch

TEXT = """
    albert apertus arcee big_bird biogpt bitnet bloom camembert codegen cohere cohere2 convbert ctrl data2vec-text
    deberta-v2 diffllama electra ernie ernie4_5 exaone4 falcon fnet gemma gemma3_text glm glm4 gpt_bigcode
    gptj granite granitemoe helium layoutlm marian mbart megatron-bert mistral mobilebert modernbert mpnet mpt mt5
    m2m_100 nemotron nystromformer olmo olmo2 olmoe openai-gpt opt pegasus persimmon phi plbart qwen2 qwen2_moe
    qwen3_moe rembert roformer seed_oss smollm3 squeezebert stablelm starcoder2 xglm xlm-roberta blenderbot-small"""
VISION = "beit deit dinov2 ijepa siglip_vision_model clip_vision_model"
SIZES = {
    1: "num_experts_per_tok",
    2: "num_hidden_layers num_layers num_decoder_layers encoder_layers decoder_layers",
    4: "num_attention_heads num_key_value_heads encoder_attention_heads decoder_attention_heads num_local_experts "
    "num_experts",
    8: "rotary_dim patch_size",
    16: "head_dim d_kv",
    32: "image_size",
    64: "hidden_size embedding_size word_embed_proj_dim pooler_hidden_size input_embedding_size true_hidden_size "
    "intra_bottleneck_size",
    128: "intermediate_size moe_intermediate_size shared_expert_intermediate_size ffn_dim d_ff dff encoder_ffn_dim "
    "decoder_ffn_dim ffn_hidden_size",
    256: "vocab_size",
}
TIMM = {
    **dict.fromkeys("test_byobnet test_efficientnet_gn test_efficientnet_evos test_mambaout test_nfnet".split(), {}),
    **dict.fromkeys("test_convnext2 lcnet_035".split(), {}),
    "cait_xxs24_224": {"img_size": 64, "depth": 2},
    "eva02_tiny_patch14_224": {"img_size": 56, "depth": 2},
    "gmlp_ti16_224": {"img_size": 64},
    "deit3_small_patch16_224": {"img_size": 64, "depth": 2},
    "xcit_nano_12_p16_224": {"depth": 2},
    "convit_tiny": {"img_size": 64, "depth": 2, "local_up_to_layer": 1},
    "pvt_v2_b0": {"depths": (1, 1, 1, 1)},
}
DIFFUSERS = "UNet2DModel UNet2DConditionModel AutoencoderKL DiTTransformer2DModel SD3Transformer2DModel"
GRAPH_LAYERS = {
    **dict.fromkeys("GCNConv SAGEConv GraphConv ResGatedGraphConv TAGConv SGConv ARMAConv LEConv GENConv".split(), {}),
    **dict.fromkeys("GATConv GATv2Conv TransformerConv FeaStConv".split(), {"heads": 2}),
    "ChebConv": {"K": 2},
}

# Each makes a model, and gives it with a function that draws a batch: arguments and keywords.
ARCHITECTURES = {}


def from_transformers(kind):
    import transformers

    default = transformers.AutoConfig.for_model(kind)
    known = {*default.to_dict(), *default.attribute_map}
    sizes = {key: size for size, keys in SIZES.items() for key in keys.split() if key in known}
    tokens = {f"{role}_token_id": 1 for role in ("pad", "bos", "eos", "decoder_start")}
    config = transformers.AutoConfig.for_model(kind, **sizes, **tokens)

    def draw():
        if kind in VISION.split():
            return (torch.randn(2, 3, 32, 32),), {}
        text, mask = torch.randint(3, 256, (2, 16)), (torch.arange(16) < torch.tensor([[16], [13]])).long()
        decoder = {"decoder_input_ids": text[:, :7]} if config.is_encoder_decoder else {}
        return (), {"input_ids": text, "attention_mask": mask, **decoder}

    return transformers.AutoModel.from_config(config), draw


def from_timm(name):
    import timm

    size = TIMM[name].get("img_size", 64)
    return timm.create_model(name, num_classes=10, **TIMM[name]), lambda: ((torch.randn(4, 3, size, size),), {})


def from_geometric(name):
    # It scripts a few helpers when it is imported, which the newest torch cannot do.
    vars(torch.jit).setdefault("script", lambda function: function)
    from torch_geometric import nn

    layer = getattr(nn, name)(16, 8, **GRAPH_LAYERS[name])
    edges = torch.randint(30, (2, 90))
    return layer, lambda: ((torch.randn(30, 16), edges), {})


def from_diffusers(name):
    import diffusers

    def image(channels):
        return torch.randn(2, channels, 8, 8)

    def steps():
        return torch.randint(1000, (2,))

    narrow = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 8}
    heads = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, "sample_size": 8}
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    crossed = {key: tuple(block.replace("Attn", "CrossAttn") for block in names) for key, names in blocks.items()}
    coders = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    joint = {"in_channels": 4, "joint_attention_dim": 16, "caption_projection_dim": 32, "pooled_projection_dim": 16}
    options, draw = {
        "UNet2DModel": (narrow | blocks, lambda: (image(3), steps())),
        "UNet2DConditionModel": (
            narrow | crossed | {"cross_attention_dim": 16},
            lambda: (image(4), steps(), torch.randn(2, 5, 16)),
        ),
        "AutoencoderKL": (narrow | coders, lambda: (image(3),)),
        "DiTTransformer2DModel": (heads, lambda: (image(4), steps(), steps())),
        "SD3Transformer2DModel": (
            heads | joint,
            lambda: (image(4), torch.randn(2, 5, 16), torch.randn(2, 16), steps()),
        ),
    }[name]
    return getattr(diffusers, name)(**options), lambda: (draw(), {})


for library, names in {
    from_transformers: [*TEXT.split(), *VISION.split()],
    from_timm: TIMM,
    from_geometric: GRAPH_LAYERS,
    from_diffusers: DIFFUSERS.split(),
}.items():
    prefix = library.__name__.removeprefix("from_")
    ARCHITECTURES |= {f"{prefix}.{name}": functools.partial(library, name) for name in names}
