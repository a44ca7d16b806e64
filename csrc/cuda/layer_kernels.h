#pragma once

#define FT_LAYER_KERNELS(X)
