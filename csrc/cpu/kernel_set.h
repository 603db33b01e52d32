// The kernels, written once. Each instruction set defines the primitives of portable.cpp in a namespace of
// its own and then includes this file. Each header builds on those above it.

// clang-format off
#include "support.h"      // buffers, conversions and threads
#include "statistics.h"   // scales and offsets as floats
#include "levels.h"       // codes to levels
#include "activations.h"  // x in the forms that the kernels read
#include "row_streams.h"  // the order in which rows are read
#include "row_codecs.h"   // a vector of codes times x
#include "row_kernel.h"   // a few tokens, at memory speed
#include "panel.h"        // a few weight rows, decoded into the cache
#include "fold.h"         // small groups, made to look like large ones
#include "tile_kernel.h"  // many tokens against a panel
#include "dense_kernel.h" // products with a dense matrix
#include "lora.h"         // both of LoRA's factors
#include "error_estimate.h" // which tokens need a more exact method
#include "epilogue.h"     // bias and the gated activation
#include "forward.h"
#include "dequantize.h"
#include "backward.h"
// clang-format on
