/* Extra rails come and go. An end that closes one says DROP on the main rail, and the other closes
 * its own end before it answers. That answer needs the other end's loop or its helper thread.
 *
 * The remaining rails take a lost rail's slices, and the program gets no event. The loss of the
 * main rail is a change of path, after which the extra ones are dialled anew. */
#include "rma/rma.h"

/* The limit keeps a peer that reads our memory without end from holding the loop. */
#define PACKETS_PER_TURN 32

void vbl_rail_init(struct vbl_rail *rail, struct vbl_rma *rma)
{
    rail->rma = rma;
    rail->next_grant = rma->grants.granted.next;
    vbl_list_init(&rail->direct.slices);
    vbl_list_init(&rail->requested.slices);
    rma->rails[rail->index] = rail;
    rma->rail_count++;
}

struct vbl_rail *vbl_rail_add(struct vbl_rma *rma, struct vbl_link *link, uint64_t number)
{
    unsigned index = 1;
    while (index < VBL_RAILS_MAX && rma->rails[index])
        index++;
    struct vbl_rail *rail = index < VBL_RAILS_MAX ? calloc(1, sizeof *rail) : NULL;
    if (!rail)
        return NULL;
    rail->link = link;
    rail->index = index;
    rail->number = number;
    vbl_rail_init(rail, rma);
    return rail;
}

struct vbl_rail *vbl_rail_find(const struct vbl_rma *rma, uint64_t number)
{
    VBL_EACH_RAIL(rail, rma, 1)
    if (rail->number == number)
        return rail;
    return NULL;
}

bool vbl_rail_stop(struct vbl_rail *rail)
{
    const struct vbl_direct_ops *direct = vbl_direct_ops_of(rail->link);
    /* A software device may go on reading an extent whose export has ended, and the message would
     * look whole. */
    if (rail->rma->offers.open && direct)
        vbl_path_fail(rail->link->path, -ECANCELED,
                      "the path was left while a message was on offer");
    bool peer_is_quiet = !direct || direct->stop_all(rail->link->path);
    vbl_serve_detach(rail);
    return peer_is_quiet;
}

/* Returns whether it has left writes parked. */
static bool remove_rail(struct vbl_rail *rail)
{
    struct vbl_rma *rma = rail->rma;
    vbl_rail_stop(rail);
    bool parked = vbl_slices_take_back(rail);
    vbl_grants_leave_rail(rail);
    vbl_offers_leave_rail(rail);
    rma->counters->doorbells += rail->link->path->doorbells;
    vbl_link_close(rail->link);
    rma->rails[rail->index] = NULL;
    rma->rail_count--;
    vbl_slots_free(&rail->imports);
    free(rail->lists);
    free(rail);
    vbl_rma_schedule(rma);
    return parked;
}

void vbl_rail_close(struct vbl_rail *rail)
{
    remove_rail(rail);
}

void vbl_rail_lose(struct vbl_rail *rail, enum vbl_log_level level, const char *why)
{
    struct vbl_rma *rma = rail->rma;
    struct vbl_link *main = rma->main.link;
    struct vbl_rma_header drop = {.kind = VBL_RMA_DROP, .handle = rail->number};
    vbl_log(rma->loop, level, "lost the rail to %s: %s", rail->link->path->info.remote, why);
    rma->counters->rails_lost++;
    vbl_schedule(rma->loop, rma->rails_task);
    /* A peer that has stopped reading is told only if it must be, or the packets would pile up. */
    if (!remove_rail(rail) && main->wire.control_out)
        return;
    rma->slices.drops_sent++;
    if (vbl_wire_queue_rma(&main->wire, &drop))
        vbl_path_fail(main->path, -ENOMEM, "out of memory");
}

int vbl_rails_on_drop(struct vbl_rail *rail)
{
    struct vbl_rail *dropped = vbl_rail_find(rail->rma, rail->header.handle);
    if (dropped)
        vbl_rail_lose(dropped, VBL_LOG_INFO, "the peer has closed it");
    rail->rma->slices.drops_taken++;
    return 0;
}

void vbl_rails_answer(struct vbl_rma *rma)
{
    struct vbl_slices *slices = &rma->slices;
    if (slices->drops_answered == slices->drops_taken || !vbl_rail_is_free(&rma->main))
        return;
    slices->drops_answered = slices->drops_taken;
    vbl_rail_send(&rma->main,
                  (struct vbl_rma_header){.kind = VBL_RMA_DROPPED, .size = slices->drops_taken});
}

void vbl_rail_transmit(struct vbl_rail *rail)
{
    for (int i = 0; i < PACKETS_PER_TURN; i++) {
        if (!vbl_rail_flush(rail))
            return;
        if (rail->result_count)
            vbl_serve_answer(rail);
        else if (!vbl_grants_export_next(rail))
            return;
    }
    vbl_path_notify(rail->link->path);
}
