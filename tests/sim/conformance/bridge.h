/* The conformance suite on the simulated fabric. Its tests are linked as they are, and each runs
 * as a simulated process. bridge.c faces the test harness and system.c the fabric, whose names
 * clash. */
#ifndef SIM_BRIDGE_H
#define SIM_BRIDGE_H

/* Runs both in one simulated process, and then kills its children. */
void simulate(void (*run)(void), void (*after)(void), const char *name);
void skip_for(const char *function);

#endif
