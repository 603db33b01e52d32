"""The vLLM plugin. vLLM finds `register` through its entry point; nothing else imports vLLM."""


def register() -> None:
    from vllm.model_executor.layers.quantization import register_quantization_config

    from quantlinear.formats.settings import NATIVE
    from quantlinear.vllm.config import QuantLinearConfig

    register_quantization_config(NATIVE)(QuantLinearConfig)
