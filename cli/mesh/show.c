/* The report marks a rank that lacks a path that another has. A pair has failed if it could not
 * connect, stopped answering for --timeout, or took longer than a step may. It fell back if it
 * is on TCP, or on one host without the shared memory that some rank offers, but never with a
 * named scheme. judge.c says when it is slow.
 *
 * With --json it is one object:
 *
 *   ranks: each has rank, host, paths, lacks_path, why_not_shm, why_not_rdma, and error if it
 *          cannot listen
 *   pairs: each direction has from, to, path, p50_us, mib_per_s, failed, fell_back, slow and
 *          reason. One that failed has the path "none" and null figures
 *   failed, fell_back, slow: how many pairs have that mark */
#include <stdlib.h>
#include <string.h>

#include "../result.h"
#include "mesh.h"

#define COLUMNS 8 /* ranks side by side */
#define WIDTH 100
#define EXPLANATION (MESH_REASON + 256)

/* ---- Notes: ranks or pairs, with each sentence said once ---- */

struct note {
    char *sentence;
    size_t order;
    char subject[32];
};

struct notes {
    struct note *all;
    size_t count, room;
    bool lost;
};

static void note_add(struct notes *notes, const char *subject, const char *label, const char *why)
{
    if (notes->count == notes->room) {
        size_t room = 2 * notes->room + 16;
        struct note *all = reallocarray(notes->all, room, sizeof *all);
        notes->lost |= !all;
        if (!all)
            return;
        notes->all = all;
        notes->room = room;
    }
    struct note *note = &notes->all[notes->count];
    note->order = notes->count;
    snprintf(note->subject, sizeof note->subject, "%s", subject);
    if (asprintf(&note->sentence, "%s: %s", label, why) < 0)
        notes->lost = true;
    else
        notes->count++;
}

static int by_sentence(const void *one, const void *other)
{
    const struct note *a = one, *b = other;
    int order = strcmp(a->sentence, b->sentence);
    return order ? order : (a->order > b->order) - (a->order < b->order);
}

/* Frees them. */
static bool notes_show(struct notes *notes)
{
    char line[WIDTH + 1] = "";
    if (notes->count) {
        qsort(notes->all, notes->count, sizeof *notes->all, by_sentence);
        text("%s", "");
    }
    for (size_t i = 0; i < notes->count; i++) {
        const struct note *note = &notes->all[i];
        if (!i || strcmp(note->sentence, note[-1].sentence) != 0)
            text("%s", note->sentence);
        size_t used = strlen(line);
        snprintf(line + used, sizeof line - used, "%s%s", used ? ", " : "    ", note->subject);
        if (i + 1 == notes->count || strcmp(note->sentence, note[1].sentence) != 0 ||
            strlen(line) + 2 + sizeof note->subject > WIDTH) {
            text("%s", line);
            *line = 0;
        }
    }
    for (size_t i = 0; i < notes->count; i++)
        free(notes->all[i].sentence);
    free(notes->all);
    return !notes->lost;
}

/* ---- Matrices ---- */

enum measure { PATH, LATENCY, BANDWIDTH };

static void write_cell(const struct mesh *mesh, struct pair pair, enum measure measure, char *to,
                       size_t size)
{
    static const unsigned mark_of[] = {MARK_FAILED | MARK_FELL_BACK, MARK_LATENCY, MARK_BANDWIDTH};
    const struct figures *figures = figures_of(mesh, pair);
    char mark = judge(mesh, pair) & mark_of[measure] ? '*' : ' ';
    if (!figures->path)
        snprintf(to, size, " %9s%c", mark == '*' ? "failed" : "-", mark);
    else if (measure == PATH)
        snprintf(to, size, " %9s%c", vbl_path_name(figures->path), mark);
    else if (measure == LATENCY)
        snprintf(to, size, " %9.2f%c", figures->p50_us, mark);
    else
        snprintf(to, size, " %9.1f%c", figures->mib_per_s, mark);
}

static void show_matrix(const struct mesh *mesh, enum measure measure, const char *title)
{
    unsigned ranks = mesh->launcher.ranks;
    char line[2 * WIDTH];
    for (unsigned first = 0; first < ranks; first += COLUMNS) {
        unsigned end = first + COLUMNS < ranks ? first + COLUMNS : ranks;
        snprintf(line, sizeof line, "%-11s", title);
        for (unsigned to = first; to < end; to++)
            snprintf(line + strlen(line), sizeof line - strlen(line), " %9u ", to);
        text("%s", "");
        text("%s", line);
        for (struct pair pair = {0}; pair.from < ranks; pair.from++) {
            snprintf(line, sizeof line, "%11u", pair.from);
            for (pair.to = first; pair.to < end; pair.to++)
                write_cell(mesh, pair, measure, line + strlen(line), sizeof line - strlen(line));
            text("%s", line);
        }
    }
}

/* ---- The report ---- */

static bool show_ranks(const struct mesh *mesh)
{
    struct notes notes = {0};
    json_open("ranks", '[');
    for (unsigned rank = 0; rank < mesh->launcher.ranks; rank++) {
        const struct card *card = mesh->cards[rank];
        char subject[32], paths[24] = "";
        snprintf(subject, sizeof subject, "rank %u", rank);
        json_open(NULL, '{');
        json_count("rank", rank);
        json_string("host", card->host);
        json_open("paths", '[');
        for (unsigned path = VBL_SHM; path <= VBL_TCP; path <<= 1) {
            if (!(card->paths & path))
                continue;
            json_string(NULL, vbl_path_name(path));
            snprintf(paths + strlen(paths), sizeof paths - strlen(paths), " %s",
                     vbl_path_name(path));
        }
        json_close(']');
        bool lacks = card->paths != mesh->offered;
        json_bool("lacks_path", lacks);
        json_string("why_not_shm", card->why_not_shm);
        json_string("why_not_rdma", card->why_not_rdma);
        json_string("error", card->why_not_listening);
        json_close('}');
        text("%s on %s:%s%s", subject, card->host, *paths ? paths : " none", lacks ? " *" : "");
        if (*card->why_not_shm)
            note_add(&notes, subject, "without shm", card->why_not_shm);
        if (*card->why_not_rdma)
            note_add(&notes, subject, "without rdma", card->why_not_rdma);
    }
    json_close(']');
    return notes_show(&notes);
}

static void put_pair(const struct mesh *mesh, struct pair pair, unsigned marks)
{
    const struct figures *figures = figures_of(mesh, pair);
    char reason[EXPLANATION];
    judge_explain(mesh, pair, marks, reason, sizeof reason);
    json_open(NULL, '{');
    json_count("from", pair.from);
    json_count("to", pair.to);
    json_string("path", vbl_path_name(figures->path));
    if (figures->path) {
        json_number("p50_us", figures->p50_us);
        json_number("mib_per_s", figures->mib_per_s);
    } else {
        json_null("p50_us");
        json_null("mib_per_s");
    }
    json_bool("failed", marks & MARK_FAILED);
    json_bool("fell_back", marks & MARK_FELL_BACK);
    json_bool("slow", marks & MARK_SLOW);
    json_string("reason", reason);
    json_close('}');
}

int mesh_show(const struct mesh *mesh)
{
    struct {
        unsigned marks;
        const char *label, *key;
        size_t count;
    } kinds[] = {{MARK_FAILED, "* failed", "failed", 0},
                 {MARK_FELL_BACK, "* fell back", "fell_back", 0},
                 {MARK_SLOW, "* slow", "slow", 0}};
    const size_t kind_count = sizeof kinds / sizeof *kinds;
    unsigned ranks = mesh->launcher.ranks;
    json_open(NULL, '{');
    bool whole = show_ranks(mesh);
    show_matrix(mesh, PATH, "path");
    show_matrix(mesh, LATENCY, "latency, us");
    show_matrix(mesh, BANDWIDTH, "MiB/s");

    struct notes notes = {0};
    json_open("pairs", '[');
    for (struct pair pair = {0}; pair.from < ranks; pair.from++)
        for (pair.to = 0; pair.to < ranks; pair.to++) {
            unsigned marks = judge(mesh, pair);
            if (pair.from != pair.to)
                put_pair(mesh, pair, marks);
            for (size_t i = 0; i < kind_count; i++) {
                char subject[32], reason[EXPLANATION];
                if (!(marks & kinds[i].marks))
                    continue;
                snprintf(subject, sizeof subject, "%u to %u", pair.from, pair.to);
                judge_explain(mesh, pair, marks & kinds[i].marks, reason, sizeof reason);
                note_add(&notes, subject, kinds[i].label, reason);
                kinds[i].count++;
            }
        }
    json_close(']');
    for (size_t i = 0; i < kind_count; i++)
        json_count(kinds[i].key, kinds[i].count);
    json_close('}');
    whole &= notes_show(&notes);
    text("%s", "");
    text("%zu pairs, each from its row to its column: %zu failed, %zu fell back, %zu slow",
         (size_t)ranks * (ranks - 1), kinds[0].count, kinds[1].count, kinds[2].count);
    if (!whole)
        return fail("out of memory: some reasons are missing");
    return kinds[0].count ? STATUS_FAILED : STATUS_OK;
}
