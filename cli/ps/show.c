/* Prints the table. With --json it is a list of objects with the keys pid, program, connection,
 * local, remote, peer_node, peer_pid, path, why_not_shm, why_not_rdma, dialled, encrypted,
 * state, age, bytes_sent, bytes_received, send_rate, receive_rate, queued, unread, waiting_for
 * and stalled.
 *
 * The states are connecting, open, resuming, closing and ended. A connection waits for
 * peer_reader, our_reader, network or new_path. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "process.h"
#include "ps.h"
#include "result.h"

#define MAX_NOTES 99 /* Each reason for passing over a path is printed once, below the table. */

enum {
    PID,
    PROGRAM,
    LOCAL,
    REMOTE,
    PATH,
    STATE,
    AGE,
    SENT,
    RECEIVED,
    QUEUED,
    UNREAD,
    WAITING,
    COLUMNS
};
typedef char cells[COLUMNS][64];

static const char *const states[VBL_PS_STATES] = {"",         "connecting", "open",
                                                  "resuming", "closing",    "ended"};
static const struct {
    const char *key, *words;
} waits[] = {[FOR_NOTHING] = {NULL, "-"},
             [FOR_PEER_READER] = {"peer_reader", "the peer's reader"},
             [FOR_OUR_READER] = {"our_reader", "our reader"},
             [FOR_NETWORK] = {"network", "the network"},
             [FOR_NEW_PATH] = {"new_path", "a new path"}};

struct notes {
    size_t count;
    const struct vbl_ps_row *rows[MAX_NOTES];
};

static const char *path_name(const struct vbl_ps_row *row)
{
    return row->path == VBL_PS_RELAY ? "relay" : vbl_path_name(row->path);
}

static double age(const struct vbl_ps_row *row)
{
    uint64_t now = now_ns();
    return (double)(now - MIN(now, row->opened_at)) / 1e9;
}

static void show_json(const struct entry *entry)
{
    const struct vbl_ps_row *row = &entry->row;
    json_open(NULL, '{');
    json_count("pid", (uint64_t)entry->pid);
    json_string("program", entry->program);
    json_count("connection", row->number);
    json_string("local", row->local);
    json_string("remote", row->remote);
    json_string("peer_node", row->peer_node);
    if (entry->peer)
        json_count("peer_pid", (uint64_t)entry->peer->pid);
    else
        json_null("peer_pid");
    json_string("path", path_name(row));
    json_string("why_not_shm", row->why_not[0]);
    json_string("why_not_rdma", row->why_not[1]);
    json_bool("dialled", row->flags & VBL_PS_DIALLED);
    json_bool("encrypted", row->flags & VBL_PS_ENCRYPTED);
    json_string("state", states[row->state]);
    json_number("age", age(row));
    json_count("bytes_sent", row->bytes_sent);
    json_count("bytes_received", row->bytes_received);
    json_number("send_rate", entry->send_rate);
    json_number("receive_rate", entry->receive_rate);
    json_count("queued", entry->queued);
    json_count("unread", entry->unread);
    if (entry->waiting)
        json_string("waiting_for", waits[entry->waiting].key);
    else
        json_null("waiting_for");
    json_bool("stalled", entry->stalled);
    json_close('}');
}

static void put_bytes(char *cell, double bytes)
{
    const char *unit = "KMGTPE";
    if (bytes < 1000) {
        sprintf(cell, "%.0f", bytes);
        return;
    }
    while ((bytes /= 1024) >= 1000 && unit[1])
        unit++;
    sprintf(cell, bytes < 10 ? "%.1f%c" : "%.0f%c", bytes, *unit);
}

static void put_age(char *cell, double seconds)
{
    int rank = (seconds >= 120) + (seconds >= 2 * 3600) + (seconds >= 2 * 86400);
    sprintf(cell, "%.0f%c", seconds / (double[]){1, 60, 3600, 86400}[rank], "smhd"[rank]);
}

/* Returns the note's number, or 0. */
static size_t note_for(struct notes *notes, const struct vbl_ps_row *row)
{
    size_t i = 0;
    if (!*row->why_not[0] && !*row->why_not[1])
        return 0;
    while (i < notes->count && (strcmp(notes->rows[i]->why_not[0], row->why_not[0]) != 0 ||
                                strcmp(notes->rows[i]->why_not[1], row->why_not[1]) != 0))
        i++;
    if (i == MAX_NOTES)
        return 0;
    notes->rows[i] = row;
    notes->count += i == notes->count;
    return i + 1;
}

static void fill(cells to, const struct entry *entry, bool rates, struct notes *notes)
{
    const struct vbl_ps_row *row = &entry->row;
    size_t note = note_for(notes, row);
    sprintf(to[PID], "%d", entry->pid);
    sprintf(to[PROGRAM], "%s", entry->program);
    sprintf(to[LOCAL], "%s", *row->local ? row->local : "-");
    sprintf(to[REMOTE], "%s", *row->remote ? row->remote : "-");
    sprintf(to[PATH], note ? "%s[%zu]" : "%s", path_name(row), note);
    sprintf(to[STATE], "%s", states[row->state]);
    put_age(to[AGE], age(row));
    put_bytes(to[SENT], rates ? entry->send_rate : (double)row->bytes_sent);
    put_bytes(to[RECEIVED], rates ? entry->receive_rate : (double)row->bytes_received);
    put_bytes(to[QUEUED], (double)entry->queued);
    put_bytes(to[UNREAD], (double)entry->unread);
    sprintf(to[WAITING], "%s%s", waits[entry->waiting].words, entry->stalled ? ", stalled" : "");
}

/* Any process may have written these texts, and a terminal obeys more than the first 32 bytes. */
static void print_line(char *line, int width)
{
    for (char *c = line; *c; c++)
        if (*c < ' ' || *c > '~')
            *c = '?';
    text("%.*s", width, line);
}

static void print_cells(cells from, const int *widths, int width)
{
    char line[sizeof(cells) + 2 * COLUMNS], *to = line;
    for (int i = 0; i < COLUMNS; i++)
        to += sprintf(to, i ? "  %*s" : "%*s",
                      i == WAITING           ? 0
                      : i == PID || i >= AGE ? widths[i]
                                             : -widths[i],
                      from[i]);
    print_line(line, width);
}

static void show_table(const struct entry **entries, size_t count, bool rates, size_t lines,
                       int width)
{
    cells head = {"PID", "PROGRAM", "LOCAL",    "REMOTE", "PATH",   "STATE",
                  "AGE", "SENT",    "RECEIVED", "QUEUED", "UNREAD", "WAITING FOR"},
          row;
    struct notes notes = {0};
    int widths[COLUMNS];
    if (rates)
        sprintf(head[SENT], "SENT/S"), sprintf(head[RECEIVED], "RECEIVED/S");
    lines--;
    count = MIN(count, lines);
    for (int i = 0; i < COLUMNS; i++)
        widths[i] = (int)strlen(head[i]);
    for (size_t at = 0; at < count; at++) {
        fill(row, entries[at], rates, &notes);
        for (int i = 0; i < COLUMNS; i++)
            widths[i] = MAX(widths[i], (int)strlen(row[i]));
    }
    print_cells(head, widths, width);
    for (size_t at = 0; at < count; at++) {
        fill(row, entries[at], rates, &notes);
        print_cells(row, widths, width);
    }
    for (size_t i = 0; i < 2 * notes.count && count < lines; i++) {
        char line[256];
        const char *why = notes.rows[i / 2]->why_not[i % 2];
        sprintf(line, "[%zu] not %s: %s", i / 2 + 1, i % 2 ? "rdma" : "shm", why);
        if (*why && ++count)
            print_line(line, width);
    }
}

static int compare_urgency(const void *one, const void *other)
{
    const struct entry *a = *(struct entry *const *)one, *b = *(struct entry *const *)other;
    double ours = a->send_rate + a->receive_rate, theirs = b->send_rate + b->receive_rate;
    if (a->stalled != b->stalled)
        return b->stalled - a->stalled;
    return ours != theirs ? (ours < theirs) - (ours > theirs) : entry_compare(a, b);
}

void show_entries(const struct entry **entries, size_t count, bool rates, size_t lines, int width)
{
    if (rates)
        qsort(entries, count, sizeof(struct entry *), compare_urgency);
    json_open(NULL, '[');
    for (size_t i = 0; i < count; i++)
        show_json(entries[i]);
    json_close(']');
    show_table(entries, count, rates, lines, width);
}
