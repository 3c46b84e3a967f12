#include "run/preload/ps.h"

#include "base/ps_file.h"

static pthread_mutex_t file_lock = PTHREAD_MUTEX_INITIALIZER;
static struct vbl_ps_file file;
static struct own descriptor;
static size_t rows;

static void close_file(void)
{
    vbl_ps_file_close(&file);
    own_close(&descriptor);
}

static struct vbl_ps_row *take_row(void)
{
    lock(&file_lock);
    if (!rows && !descriptor.fd) {
        close_file();
        own_adopt(&descriptor, vbl_ps_file_open(&file), &file_lock);
    }
    struct vbl_ps_row *row = descriptor.fd ? vbl_ps_file_take(&file, descriptor.fd) : NULL;
    rows += row != NULL;
    unlock(&file_lock);
    return row;
}

static uint64_t hash(uint64_t sum, const char *text)
{
    while (*text)
        sum = (sum + (uint8_t)*text++) * 0x9e3779b97f4a7c15;
    return sum ^ sum >> 32;
}

void ps_add(struct sock *sock)
{
    struct vbl_ps_row *row = sock->row ? NULL : take_row();
    if (!row)
        return;
    VBL_PS_TEXT(row->local, vbl_ip_text(&sock->meeting.ends.local).text);
    VBL_PS_TEXT(row->remote, vbl_ip_text(&sock->meeting.ends.remote).text);
    row->id = hash(hash(1, sock->dialled ? row->local : row->remote),
                   sock->dialled ? row->remote : row->local);
    row->number = (uint32_t)sock->fd;
    row->opened_at = vbl_clock();
    row->flags = (uint8_t)(VBL_PS_RUN | sock->dialled * VBL_PS_DIALLED);
    row->state = VBL_PS_OPEN;
    sock->row = row;
    ps_write_path(sock);
}

void ps_write_path(struct sock *sock)
{
    const struct link *link = &sock->link;
    struct vbl_ps_row *row = sock->row;
    if (!row)
        return;
    bool is_fast = link->output == FLOW_OPEN ||
                   (link->input == FLOW_OPEN && !(link->in.lane->gate & LANE_FINISHED));
    enum why why = sock->shown_why = sock->tally.why;
    bool is_far = why == WHY_NO_RELAY || why == WHY_NO_RDMA || why == WHY_OTHER_HOST;
    row->path = !is_fast ? VBL_TCP : link->relayed ? VBL_PS_RELAY : VBL_SHM;
    VBL_PS_TEXT(row->why_not[is_far], is_fast ? "" : report_sentence(why));
    *row->why_not[!is_far] = 0;
    ps_write_counts(sock);
}

void ps_remove(struct sock *sock)
{
    if (!sock->row)
        return;
    lock(&file_lock);
    vbl_ps_file_give(&file, sock->row);
    rows--;
    unlock(&file_lock);
    sock->row = NULL;
}

bool ps_asks_for_log(void)
{
    lock(&file_lock);
    bool asks = file.table && file.table->head.log_level >= VBL_LOG_INFO;
    unlock(&file_lock);
    return asks;
}

void ps_release(void)
{
    lock(&file_lock);
    if (!rows)
        close_file();
    unlock(&file_lock);
}

void ps_forget(bool may_close)
{
    pthread_mutex_init(&file_lock, NULL);
    rows = 0;
    if (may_close)
        close_file();
}
