#include "cards.h"

#include <stdlib.h>

#include "sim.h"

static const struct card cards[] = {
    {
        .name = "plain",
        .fabric = ROCE,
        .ideal = true,
        .has_windows = true,
        .has_srq = true,
        .has_xrc = true,
        .max_inline = 512,
    },
    {
        .name = "rxe",
        .fabric = ROCE,
        .soft = true,
        .has_windows = true,
        .has_srq = true,
        .max_inline = 512,
    },
    {
        .name = "siw",
        .fabric = IWARP,
        .soft = true,
        .has_srq = true,
        .max_inline = 80,
    },
    {
        .name = "mlx5",
        .fabric = ROCE,
        .purges = true,
        .has_windows = true,
        .has_srq = true,
        .has_xrc = true,
        .max_inline = 828,
    },
    {
        .name = "mlx4",
        .fabric = INFINIBAND,
        .purges = true,
        .has_windows = true,
        .has_srq = true,
        .has_xrc = true,
        .max_inline = 1024,
    },
    {
        .name = "bnxt_re",
        .fabric = ROCE,
        .purges = true,
        .has_srq = true,
        .max_inline = 96,
    },
    {
        .name = "irdma",
        .fabric = ROCE,
        .purges = true,
        .max_inline = 101,
    },
    {
        .name = "irdma-iwarp",
        .fabric = IWARP,
        .depths = DEPTHS_HIDDEN,
        .purges = true,
        .max_inline = 48,
    },
    {
        .name = "cxgb4",
        .fabric = IWARP,
        .has_srq = true,
        .max_inline = 280,
    },
    {
        .name = "qedr",
        .fabric = ROCE,
        .has_srq = true,
        .max_inline = 256,
    },
    {
        .name = "erdma",
        .fabric = IWARP,
        .depths = DEPTHS_UNSENT,
        .rejects_by_reset = true,
        .max_inline = 96,
    },
    {
        .name = "hfi1",
        .fabric = INFINIBAND,
        .has_srq = true,
    },
    {
        .name = "mana",
        .fabric = ROCE,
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
    while (!card->has_xrc);
    return card;
}
