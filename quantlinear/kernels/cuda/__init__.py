"""The CUDA C++ kernels: compiled by NVRTC at first use and launched from the native extension."""
