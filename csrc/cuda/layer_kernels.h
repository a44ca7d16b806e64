// The list of the layers' kernels.
#pragma once

#include "cuda/aggregate_kernels.h"
#include "cuda/attention_kernels.h"
#include "cuda/block_kernels.h"
#include "cuda/dense_kernels.h"

#define FT_LAYER_KERNELS(X) FT_BLOCK_KERNELS(X) FT_DENSE_KERNELS(X) FT_AGGREGATE_KERNELS(X) FT_ATTENTION_KERNELS(X)
