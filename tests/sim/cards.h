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

/* What becomes of more inline bytes than a card takes. */
enum excess {
    REFUSED_AT_CREATE,
    CUT_DOWN,        /* the queue pair is made, and says what it got */
    REFUSED_AT_POST, /* the queue pair is made, and echoes what was asked */
    IGNORED,         /* so is this one, but its SENDs are then read through their keys */
};

/* A feature that is only CLAIMED is in the device's attributes, and fails when it is used. */
enum support { LACKS, HAS, CLAIMED };

struct card {
    const char *name;
    const char *module; /* the driver of its PCI function, as sysfs has it */
    uint32_t vendor_id;
    enum fabric fabric;
    bool soft;  /* Soft-RoCE or Soft-iWARP */
    bool ideal; /* it has none of the habits that all cards share */

    uint32_t max_inline;
    enum excess excess_inline;
    int max_sge;
    int max_reads, max_responses; /* of a queue pair, as it says */
    int vectors;                  /* for completions */
    enum depths depths;
    enum support windows, srq, xrc;
    int refused_rights; /* of a region */

    bool purges;           /* destroying a queue pair takes its completions out of the CQ */
    bool cq_points_at_qp;  /* polling one of those after that reads freed memory */
    bool loses_receives;   /* a receive of an SRQ that a queue pair takes with it is not reported */
    bool srq_defers;       /* after completions out of order, posts to an SRQ are held back */
    bool rejects_by_reset; /* iWARP: a program's reject looks as if nobody listened */
    bool fences_sends_only;
    bool negative_errors;     /* from a post */
    bool refuses_after_error; /* a post to a failed queue pair is not flushed */
    bool refuses_key_0;       /* even in an inline SEND */
    bool frees_opened_qp;     /* it destroys a handle from ibv_open_qp as a whole queue pair */
    bool pins_queues;         /* as mlx5 does */
    /* It fails where no real family is known to: binds, a SEND's second part, deep READs. */
    bool boasts;
};

#define BOASTER_READS 4 /* that it really takes */

/* Fails the run if there is none of this name. */
const struct card *card_named(const char *name);
/* The one that CARD names, or else "plain": RoCE, with every feature and no habit. */
const struct card *card_chosen(void);
/* Draws one of this fabric. */
const struct card *card_draw(enum fabric fabric);
/* Draws one of this fabric that has XRC. iWARP has none. */
const struct card *card_draw_with_xrc(enum fabric fabric);

#endif
