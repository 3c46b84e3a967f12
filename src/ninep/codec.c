/* One table says what each message holds, and both directions are read from it. */
#include "codec.h"

#include <endian.h>

/* A number's kind is its width. */
enum kind { END, U8 = 1, U16 = 2, U32 = 4, U64 = 8, TEXT, LOW32, OPTIONAL32, NAMES, QIDS, DATA };

struct field {
    uint8_t kind;
    uint16_t offset;
};

/* clang-format off */
#define AT(kind, name) {kind, offsetof(struct vbl_9p_message, name)}
#define N(name) AT(sizeof((struct vbl_9p_message *)0)->name, name)
#define S(name) AT(TEXT, name)
#define TIME(name) N(attr.name.seconds), N(attr.name.nanoseconds)
#define QID N(qid.type), N(qid.version), N(qid.path)
#define RANGE N(lock.start), N(lock.length), N(lock.process), S(lock.host)
#define FIELDS(...) (const struct field[]){__VA_ARGS__, {END, 0}}
#define NOTHING {END, 0}
#define PAIR(type, request, reply) [VBL_9P_##type] = FIELDS request, FIELDS reply

static const struct field *const layouts[UINT8_MAX + 1] = {
    [VBL_9P_ERROR] = FIELDS(N(error)),
    PAIR(STATFS, (N(fid)),
         (N(statfs.type), N(statfs.block_size), N(statfs.blocks), N(statfs.free_blocks),
          N(statfs.available_blocks), N(statfs.files), N(statfs.free_files), N(statfs.id),
          N(statfs.name_max))),
    PAIR(OPEN, (N(fid), N(flags)), (QID, N(count))),
    PAIR(CREATE, (N(fid), S(name), N(flags), N(mode), N(gid)), (QID, N(count))),
    PAIR(SYMLINK, (N(fid), S(name), S(text), N(gid)), (QID)),
    PAIR(MKNOD, (N(fid), S(name), N(mode), N(major), N(minor), N(gid)), (QID)),
    PAIR(RENAME, (N(fid), N(fid2), S(name)), (NOTHING)),
    PAIR(READLINK, (N(fid)), (S(text))),
    PAIR(GETATTR, (N(fid), N(attr.valid)),
         (N(attr.valid), N(attr.qid.type), N(attr.qid.version), N(attr.qid.path), N(attr.mode),
          N(attr.uid), N(attr.gid), N(attr.links), N(attr.device), N(attr.size),
          N(attr.block_size), N(attr.blocks), TIME(atime), TIME(mtime), TIME(ctime), TIME(btime),
          N(attr.generation), N(attr.data_version))),
    PAIR(SETATTR, (N(fid), AT(LOW32, attr.valid), N(attr.mode), N(attr.uid), N(attr.gid),
                   N(attr.size), TIME(atime), TIME(mtime)), (NOTHING)),
    PAIR(XATTRWALK, (N(fid), N(fid2), S(name)), (N(offset))),
    PAIR(XATTRCREATE, (N(fid), S(name), N(offset), N(flags)), (NOTHING)),
    PAIR(READDIR, (N(fid), N(offset), N(count)), (N(count), AT(DATA, data))),
    PAIR(FSYNC, (N(fid), AT(OPTIONAL32, flags)), (NOTHING)), /* diod's clients leave it out */
    PAIR(LOCK, (N(fid), N(lock.type), N(flags), RANGE), (N(status))),
    PAIR(GETLOCK, (N(fid), N(lock.type), RANGE), (N(lock.type), RANGE)),
    PAIR(LINK, (N(fid), N(fid2), S(name)), (NOTHING)),
    PAIR(MKDIR, (N(fid), S(name), N(mode), N(gid)), (QID)),
    PAIR(RENAMEAT, (N(fid), S(name), N(fid2), S(text)), (NOTHING)),
    PAIR(UNLINKAT, (N(fid), S(name), N(flags)), (NOTHING)),
    PAIR(VERSION, (N(count), S(text)), (N(count), S(text))),
    PAIR(AUTH, (N(fid), S(text), S(name), N(uid)), (QID)),
    PAIR(ATTACH, (N(fid), N(fid2), S(text), S(name), N(uid)), (QID)),
    PAIR(FLUSH, (N(old_tag)), (NOTHING)),
    PAIR(WALK, (N(fid), N(fid2), AT(NAMES, names)), (AT(QIDS, qids))),
    PAIR(READ, (N(fid), N(offset), N(count)), (N(count), AT(DATA, data))),
    PAIR(WRITE, (N(fid), N(offset), N(count), AT(DATA, data)), (N(count))),
    PAIR(CLUNK, (N(fid)), (NOTHING)),
    PAIR(REMOVE, (N(fid)), (NOTHING)),
};
/* clang-format on */

bool vbl_9p_is_request(uint8_t type)
{
    return type % 2 == 0 && layouts[type];
}

/* Past the end it reads zeros and writes nothing. */
struct cursor {
    uint8_t *at, *end;
    bool bad;
};

static inline uint8_t *step(struct cursor *cursor, size_t size)
{
    if ((size_t)(cursor->end - cursor->at) < size) {
        cursor->bad = true;
        return NULL;
    }
    cursor->at += size;
    return cursor->at - size;
}

/* ---- Reading ---- */

static inline uint64_t get(struct cursor *cursor, size_t width)
{
    uint64_t value = 0;
    const uint8_t *from = step(cursor, width);
    if (from)
        memcpy(&value, from, width);
    return le64toh(value);
}

/* The text moves over its length, which makes room for a NUL. */
static const char *get_text(struct cursor *cursor)
{
    size_t length = get(cursor, 2);
    uint8_t *from = step(cursor, length);
    if (cursor->bad || memchr(from, 0, length)) {
        cursor->bad = true;
        return "";
    }
    char *text = memmove(from - 2, from, length);
    text[length] = 0;
    return text;
}

static void get_qid(struct cursor *cursor, struct vbl_9p_qid *qid)
{
    qid->type = (uint8_t)get(cursor, 1);
    qid->version = (uint32_t)get(cursor, 4);
    qid->path = get(cursor, 8);
}

static void get_steps(struct cursor *cursor, enum kind kind, struct vbl_9p_message *message)
{
    message->count = (uint32_t)get(cursor, 2);
    cursor->bad |= message->count > VBL_9P_WALK_MAX;
    for (uint32_t i = 0; i < message->count && !cursor->bad; i++)
        if (kind == NAMES)
            message->names[i] = get_text(cursor);
        else
            get_qid(cursor, &message->qids[i]);
}

static inline void get_field(struct cursor *cursor, struct field field,
                             struct vbl_9p_message *message)
{
    void *to = (char *)message + field.offset;
    switch (field.kind) {
    case U8:
        *(uint8_t *)to = (uint8_t)get(cursor, 1);
        break;
    case U16:
        *(uint16_t *)to = (uint16_t)get(cursor, 2);
        break;
    case U32:
        *(uint32_t *)to = (uint32_t)get(cursor, 4);
        break;
    case U64:
        *(uint64_t *)to = get(cursor, 8);
        break;
    case LOW32:
        *(uint64_t *)to = get(cursor, 4);
        break;
    case OPTIONAL32:
        *(uint32_t *)to = cursor->at < cursor->end ? (uint32_t)get(cursor, 4) : 0;
        break;
    case TEXT:
        *(const char **)to = get_text(cursor);
        break;
    case DATA:
        message->data = step(cursor, message->count);
        break;
    default:
        get_steps(cursor, field.kind, message);
    }
}

int vbl_9p_decode(uint8_t *bytes, size_t size, struct vbl_9p_message *message)
{
    struct cursor cursor = {bytes, bytes + size, false};
    memset(message, 0, sizeof *message);
    uint64_t claimed = get(&cursor, 4);
    message->type = (uint8_t)get(&cursor, 1);
    message->tag = (uint16_t)get(&cursor, 2);
    if (cursor.bad || claimed != size)
        return -EPROTO;
    const struct field *field = layouts[message->type];
    if (!field)
        return -EOPNOTSUPP;
    for (; field->kind; field++)
        get_field(&cursor, *field, message);
    return cursor.bad || cursor.at != cursor.end ? -EPROTO : 0;
}

int vbl_9p_next_entry(struct vbl_9p_message *reply, struct vbl_9p_entry *entry)
{
    if (!reply->count)
        return 0;
    uint8_t *data = (uint8_t *)reply->data; /* the client's own buffer */
    struct cursor cursor = {data, data + reply->count, false};
    get_qid(&cursor, &entry->qid);
    entry->next = get(&cursor, 8);
    entry->type = (uint8_t)get(&cursor, 1);
    entry->name = get_text(&cursor);
    if (cursor.bad)
        return FAIL(-EPROTO, "the server sent a malformed directory entry");
    reply->data = cursor.at;
    reply->count = (uint32_t)(cursor.end - cursor.at);
    return 1;
}

/* ---- Writing ---- */

static inline void put(struct cursor *cursor, size_t width, uint64_t value)
{
    uint8_t *to = step(cursor, width);
    value = htole64(value);
    if (to)
        memcpy(to, &value, width);
}

static void put_text(struct cursor *cursor, const char *text)
{
    size_t length = text ? strlen(text) : 0;
    cursor->bad |= length > UINT16_MAX;
    put(cursor, 2, length);
    uint8_t *to = step(cursor, length);
    if (to && length)
        memcpy(to, text, length); /* NOLINT(bugprone-not-null-terminated-result) */
}

static void put_qid(struct cursor *cursor, const struct vbl_9p_qid *qid)
{
    put(cursor, 1, qid->type);
    put(cursor, 4, qid->version);
    put(cursor, 8, qid->path);
}

static void put_steps(struct cursor *cursor, enum kind kind, const struct vbl_9p_message *message)
{
    put(cursor, 2, message->count);
    cursor->bad |= message->count > VBL_9P_WALK_MAX;
    for (uint32_t i = 0; i < message->count && !cursor->bad; i++)
        if (kind == NAMES)
            put_text(cursor, message->names[i]);
        else
            put_qid(cursor, &message->qids[i]);
}

static inline void put_field(struct cursor *cursor, struct field field,
                             const struct vbl_9p_message *message)
{
    const void *from = (const char *)message + field.offset;
    switch (field.kind) {
    case U8:
        put(cursor, 1, *(const uint8_t *)from);
        break;
    case U16:
        put(cursor, 2, *(const uint16_t *)from);
        break;
    case U32:
    case OPTIONAL32:
        put(cursor, 4, *(const uint32_t *)from);
        break;
    case U64:
        put(cursor, 8, *(const uint64_t *)from);
        break;
    case LOW32:
        put(cursor, 4, *(const uint64_t *)from);
        break;
    case TEXT:
        put_text(cursor, *(const char *const *)from);
        break;
    case DATA:
        break;
    default:
        put_steps(cursor, field.kind, message);
    }
}

size_t vbl_9p_encode(const struct vbl_9p_message *message, uint8_t *to, size_t room)
{
    struct cursor cursor = {to, to + room, false};
    const struct field *field = layouts[message->type];
    put(&cursor, 4, 0);
    put(&cursor, 1, message->type);
    put(&cursor, 2, message->tag);
    for (; field && field->kind; field++)
        put_field(&cursor, *field, message);
    if (!field || cursor.bad)
        return 0;
    size_t size = (size_t)(cursor.at - to);
    cursor.at = to;
    put(&cursor, 4, size + vbl_9p_data_size(message));
    return size;
}

bool vbl_9p_listing_add(vbl_9p_listing *listing, const struct vbl_9p_entry *entry)
{
    struct cursor cursor = {listing->at, listing->end, listing->full};
    put_qid(&cursor, &entry->qid);
    put(&cursor, 8, entry->next);
    put(&cursor, 1, entry->type);
    put_text(&cursor, entry->name);
    listing->full = cursor.bad;
    if (!cursor.bad)
        listing->at = cursor.at;
    return !cursor.bad;
}
