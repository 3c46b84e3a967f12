#include "cards.h"

#include <infiniband/verbs.h>
#include <stdlib.h>

#include "sim.h"

/* The counts of parts, READs and vectors are typical of a family. Models and firmware differ. */
static const struct card cards[] = {
    {
        .name = "plain",
        .fabric = ROCE,
        .ideal = true,
        .max_inline = 512,
        .max_sge = 2,
        .max_reads = 16,
        .max_responses = 16,
        .vectors = 1,
        .windows = HAS,
        .srq = HAS,
        .xrc = HAS,
    },
    {
        .name = "rxe",
        .vendor_id = 0xffffff,
        .fabric = ROCE,
        .soft = true,
        .max_inline = 512,
        .max_sge = 32,
        .max_reads = 128,
        .max_responses = 128,
        .vectors = 2,
        .windows = HAS,
        .srq = HAS,
        .loses_receives = true,
    },
    {
        .name = "siw",
        .vendor_id = 0x626d74,
        .fabric = IWARP,
        .soft = true,
        .max_inline = 80,
        .max_sge = 6,
        .max_reads = 128,
        .max_responses = 128,
        .vectors = 2,
        .srq = HAS,
        .loses_receives = true,
        .negative_errors = true,
    },
    {
        .name = "mlx5",
        .module = "mlx5_core",
        .vendor_id = 0x2c9,
        .fabric = ROCE,
        .max_inline = 828,
        .max_sge = 30,
        .max_reads = 16,
        .max_responses = 16,
        .vectors = 63,
        .windows = HAS,
        .srq = HAS,
        .xrc = HAS,
        .purges = true,
        .frees_opened_qp = true,
        .pins_queues = true,
    },
    {
        .name = "mlx4",
        .module = "mlx4_core",
        .vendor_id = 0x2c9,
        .fabric = INFINIBAND,
        .max_inline = 1024,
        .max_sge = 32,
        .max_reads = 128,
        .max_responses = 16,
        .vectors = 16,
        .windows = HAS,
        .srq = HAS,
        .xrc = HAS,
        .purges = true,
    },
    {
        .name = "bnxt_re",
        .module = "bnxt_en",
        .vendor_id = 0x14e4,
        .fabric = ROCE,
        .max_inline = 96,
        .max_sge = 6,
        .max_reads = 126,
        .max_responses = 126,
        .vectors = 8,
        .windows = CLAIMED,
        .srq = HAS,
        .purges = true,
        .loses_receives = true,
        .negative_errors = true,
    },
    {
        .name = "irdma",
        .module = "ice",
        .vendor_id = 0x8086,
        .fabric = ROCE,
        .max_inline = 101,
        .max_sge = 13,
        .max_reads = 255,
        .max_responses = 127,
        .vectors = 8,
        .purges = true,
    },
    {
        .name = "irdma-iwarp",
        .module = "i40e",
        .vendor_id = 0x8086,
        .fabric = IWARP,
        .depths = DEPTHS_HIDDEN,
        .max_inline = 48,
        .max_sge = 3,
        .max_reads = 127,
        .max_responses = 63,
        .vectors = 8,
        .purges = true,
    },
    {
        .name = "cxgb4",
        .module = "cxgb4",
        .vendor_id = 0x1425,
        .fabric = IWARP,
        .max_inline = 280,
        .excess_inline = REFUSED_AT_POST,
        .max_sge = 4,
        .max_reads = 32,
        .max_responses = 32,
        .vectors = 8,
        .srq = HAS,
        .srq_defers = true,
        .fences_sends_only = true,
        .negative_errors = true,
        .refuses_after_error = true,
    },
    {
        .name = "qedr",
        .module = "qede",
        .vendor_id = 0x1077,
        .fabric = ROCE,
        .max_inline = 256,
        .max_sge = 4,
        .max_reads = 32,
        .max_responses = 32,
        .vectors = 8,
        .srq = HAS,
        .xrc = CLAIMED,
        .cq_points_at_qp = true,
        .negative_errors = true,
    },
    {
        .name = "qedr-iwarp",
        .module = "qede",
        .vendor_id = 0x1077,
        .fabric = IWARP,
        .max_inline = 128,
        .max_sge = 4,
        .max_reads = 32,
        .max_responses = 32,
        .vectors = 8,
        .srq = HAS,
        .cq_points_at_qp = true,
        .negative_errors = true,
    },
    {
        .name = "erdma",
        .module = "erdma",
        .vendor_id = 0x1ded,
        .fabric = IWARP,
        .depths = DEPTHS_UNSENT,
        .rejects_by_reset = true,
        .max_inline = 96,
        .excess_inline = REFUSED_AT_POST,
        .max_sge = 6,
        .max_reads = 128,
        .max_responses = 128,
        .vectors = 8,
        .negative_errors = true,
    },
    {
        .name = "hfi1",
        .module = "hfi1",
        .vendor_id = 0x1175,
        .fabric = INFINIBAND,
        .excess_inline = CUT_DOWN,
        .max_sge = 96,
        .max_reads = 255,
        .max_responses = 16,
        .vectors = 8,
        .srq = HAS,
        .refuses_key_0 = true,
    },
    {
        .name = "mana",
        .module = "mana",
        .fabric = ROCE,
        .excess_inline = IGNORED,
        .max_sge = 2,
        .max_reads = 16,
        .max_responses = 16,
        .vectors = 8,
        .refused_rights = IBV_ACCESS_MW_BIND | IBV_ACCESS_RELAXED_ORDERING,
    },
    {
        .name = "efa",
        .module = "efa",
        .vendor_id = 0x1d0f,
        .fabric = EFA,
        .max_inline = 32,
        .max_sge = 2,
        .vectors = 8,
    },
    /* This is no family. It stands for a card that the library has never heard of. */
    {
        .name = "boaster",
        .module = "boaster",
        .vendor_id = 0xb0a57,
        .fabric = ROCE,
        .excess_inline = IGNORED,
        .max_sge = 2,
        .max_reads = 16,
        .max_responses = 16,
        .vectors = 1,
        .windows = CLAIMED,
        .srq = CLAIMED,
        .xrc = CLAIMED,
        .boasts = true,
    },
};

const struct card *card_named(const char *name)
{
    for (const struct card *card = cards; card < cards + LENGTH(cards); card++)
        if (!strcmp(card->name, name))
            return card;
    fail("there is no card named %s", name);
}

const struct card *card_chosen(void)
{
    const char *name = getenv("CARD");
    return card_named(name ? name : "plain");
}

const struct card *card_draw(enum fabric fabric)
{
    const struct card *card;
    do
        card = &cards[below(LENGTH(cards))];
    while (card->fabric != fabric);
    return card;
}

const struct card *card_draw_with_xrc(enum fabric fabric)
{
    const struct card *card;
    do
        card = card_draw(fabric);
    while (card->xrc != HAS);
    return card;
}
