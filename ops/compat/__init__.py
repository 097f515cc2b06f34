"""Our operators under the names and signatures of the research kernels that they replace."""

from .dcn_functions import DCNv3Function, DCNv4Function
from .depthwise_conv2d_implicit_gemm import DepthWiseConv2dImplicitGEMM
from .depthwise_conv3d import DepthwiseConv3d, depthwise_conv3d
from .function_sepconv import FunctionSepconv, ModuleSepconv, sepconv_func
from .import_names import install

__all__ = [
    "DCNv3Function",
    "DCNv4Function",
    "DepthWiseConv2dImplicitGEMM",
    "DepthwiseConv3d",
    "FunctionSepconv",
    "ModuleSepconv",
    "depthwise_conv3d",
    "install",
    "sepconv_func",
]
