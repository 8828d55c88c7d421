// The collectors that are compiled for every tile product. Each is a template on the score's type.
#pragma once

#include "cuda/search/collectors/group_minima.h"
#include "cuda/search/collectors/under_threshold.h"

#define VQCORE_COLLECTORS(COLLECTOR) COLLECTOR(GroupMinima) COLLECTOR(UnderThreshold)
