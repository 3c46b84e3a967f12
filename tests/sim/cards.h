/* A profile has the rules of one family of card, as read in its driver and its rdma-core provider.
 * It is no card: none has been compared with the hardware. */
#ifndef SIM_CARDS_H
#define SIM_CARDS_H

#include <stdbool.h>
#include <stdint.h>

/* Only cards of one fabric can talk to each other. */
enum fabric { ROCE, INFINIBAND, IWARP, EFA };

/* What an iWARP card does with the two ends' READ depths. */
enum depths {
    DEPTHS_TOLD,   /* a request's event has the dialler's, and the accept is held to them */
    DEPTHS_HIDDEN, /* it has the card's own limit and a 0, and the accept is sent as it is */
    DEPTHS_UNSENT, /* it has the card's own limits, and neither end learns the other's */
};

struct card {
    const char *name;
    enum fabric fabric;
    bool soft;   /* Soft-RoCE or Soft-iWARP */
    bool ideal;  /* it has none of the habits that all cards share */
    bool purges; /* destroying a queue pair takes its completions out of the CQ */
    bool has_windows, has_srq, has_xrc;
    uint32_t max_inline;
    enum depths depths;
    bool rejects_by_reset; /* iWARP: a program's reject looks as if nobody listened */
};

/* Fails the run if there is none of this name. */
const struct card *card_named(const char *name);
/* The one that CARD names, or else "plain": RoCE, with every feature and no habit. */
const struct card *card_chosen(void);
/* Draws one of this fabric. */
const struct card *card_draw(enum fabric fabric);
/* Draws one of this fabric that has XRC. iWARP has none. */
const struct card *card_draw_with_xrc(enum fabric fabric);

#endif
