/* Products of activations and packed weights. */
#include "common.h"
