/* What only VERBLINE_LOG's writer calls. A simulated process has no standard error. */
#include "sim.h"

NOT_SIMULATED(pthread_cond_broadcast)
NOT_SIMULATED(pthread_cond_clockwait)
