/* The part of NFS version 3 and its MOUNT protocol (RFC 1813) that plain files and folders need.
 * Where several procedures have results of one shape, they share a type. */

const NFS3_NAME_MAX = 255;

enum nfs3_status {
    NFS3_OK = 0,
    NFS3ERR_NOENT = 2,
    NFS3ERR_EXIST = 17,
    NFS3ERR_NOTDIR = 20,
    NFS3ERR_ISDIR = 21,
    NFS3ERR_INVAL = 22,
    NFS3ERR_FBIG = 27,
    NFS3ERR_NOSPC = 28,
    NFS3ERR_NAMETOOLONG = 63,
    NFS3ERR_NOTEMPTY = 66,
    NFS3ERR_STALE = 70,
    NFS3ERR_NOT_SYNC = 10002,
    NFS3ERR_TOOSMALL = 10005
};

enum nfs3_type { NFS3_FILE = 1, NFS3_FOLDER = 2 };

typedef opaque nfs3_handle<64>;
typedef string nfs3_name<1024>;

struct nfs3_time {
    unsigned int seconds;
    unsigned int nanoseconds;
};

struct nfs3_attributes {
    nfs3_type type;
    unsigned int mode;
    unsigned int links;
    unsigned int uid;
    unsigned int gid;
    unsigned hyper size;
    unsigned hyper used;
    unsigned hyper device;
    unsigned hyper file_system;
    unsigned hyper id;
    nfs3_time accessed;
    nfs3_time modified;
    nfs3_time changed;
};

struct nfs3_before {
    unsigned hyper size;
    nfs3_time modified;
    nfs3_time changed;
};

struct nfs3_change {
    nfs3_before *before;
    nfs3_attributes *after;
};

enum nfs3_time_source { NFS3_KEEP_TIME = 0, NFS3_SERVER_TIME = 1, NFS3_CLIENT_TIME = 2 };

union nfs3_new_time switch (nfs3_time_source source) {
case NFS3_CLIENT_TIME:
    nfs3_time time;
default:
    void;
};

struct nfs3_settings {
    unsigned int *mode;
    unsigned int *uid;
    unsigned int *gid;
    unsigned hyper *size;
    nfs3_new_time accessed;
    nfs3_new_time modified;
};

struct nfs3_place {
    nfs3_handle folder;
    nfs3_name name;
};

union nfs3_getattr_result switch (nfs3_status status) {
case NFS3_OK:
    nfs3_attributes ok;
default:
    void;
};

struct nfs3_setattr {
    nfs3_handle file;
    nfs3_settings settings;
    nfs3_time *guard;
};

struct nfs3_change_result {
    nfs3_status status;
    nfs3_change change;
};

struct nfs3_found {
    nfs3_handle file;
    nfs3_attributes *attributes;
    nfs3_attributes *folder;
};

union nfs3_lookup_result switch (nfs3_status status) {
case NFS3_OK:
    nfs3_found ok;
default:
    nfs3_attributes *folder;
};

struct nfs3_access {
    nfs3_handle file;
    unsigned int wanted;
};

struct nfs3_granted {
    nfs3_attributes *attributes;
    unsigned int granted;
};

union nfs3_access_result switch (nfs3_status status) {
case NFS3_OK:
    nfs3_granted ok;
default:
    nfs3_attributes *attributes;
};

struct nfs3_range {
    nfs3_handle file;
    unsigned hyper offset;
    unsigned int count;
};

struct nfs3_data {
    nfs3_attributes *attributes;
    unsigned int count;
    bool end;
    opaque data<>;
};

union nfs3_read_result switch (nfs3_status status) {
case NFS3_OK:
    nfs3_data ok;
default:
    nfs3_attributes *attributes;
};

enum nfs3_stability { NFS3_UNSTABLE = 0, NFS3_DATA_SYNC = 1, NFS3_FILE_SYNC = 2 };

struct nfs3_write {
    nfs3_handle file;
    unsigned hyper offset;
    unsigned int count;
    nfs3_stability stability;
    opaque data<>;
};

struct nfs3_written {
    nfs3_change change;
    unsigned int count;
    nfs3_stability stability;
    unsigned hyper verifier;
};

union nfs3_write_result switch (nfs3_status status) {
case NFS3_OK:
    nfs3_written ok;
default:
    nfs3_change change;
};

enum nfs3_create_mode { NFS3_UNCHECKED = 0, NFS3_GUARDED = 1, NFS3_EXCLUSIVE = 2 };

union nfs3_creation switch (nfs3_create_mode mode) {
case NFS3_EXCLUSIVE:
    unsigned hyper verifier;
default:
    nfs3_settings settings;
};

struct nfs3_create {
    nfs3_place place;
    nfs3_creation how;
};

struct nfs3_mkdir {
    nfs3_place place;
    nfs3_settings settings;
};

struct nfs3_made {
    nfs3_handle *file;
    nfs3_attributes *attributes;
    nfs3_change folder;
};

union nfs3_create_result switch (nfs3_status status) {
case NFS3_OK:
    nfs3_made ok;
default:
    nfs3_change folder;
};

struct nfs3_rename {
    nfs3_place from;
    nfs3_place to;
};

struct nfs3_rename_result {
    nfs3_status status;
    nfs3_change from;
    nfs3_change to;
};

struct nfs3_readdir {
    nfs3_handle folder;
    unsigned hyper cookie;
    unsigned hyper verifier;
    unsigned int count;
};

struct nfs3_entry {
    unsigned hyper id;
    nfs3_name name;
    unsigned hyper cookie;
    nfs3_entry *next;
};

struct nfs3_entries {
    nfs3_attributes *attributes;
    unsigned hyper verifier;
    nfs3_entry *first;
    bool end;
};

union nfs3_readdir_result switch (nfs3_status status) {
case NFS3_OK:
    nfs3_entries ok;
default:
    nfs3_attributes *attributes;
};

struct nfs3_readdirplus {
    nfs3_handle folder;
    unsigned hyper cookie;
    unsigned hyper verifier;
    unsigned int names_count;
    unsigned int count;
};

struct nfs3_full_entry {
    unsigned hyper id;
    nfs3_name name;
    unsigned hyper cookie;
    nfs3_attributes *attributes;
    nfs3_handle *file;
    nfs3_full_entry *next;
};

struct nfs3_full_entries {
    nfs3_attributes *attributes;
    unsigned hyper verifier;
    nfs3_full_entry *first;
    bool end;
};

union nfs3_readdirplus_result switch (nfs3_status status) {
case NFS3_OK:
    nfs3_full_entries ok;
default:
    nfs3_attributes *attributes;
};

struct nfs3_usage {
    nfs3_attributes *attributes;
    unsigned hyper bytes;
    unsigned hyper free_bytes;
    unsigned hyper available_bytes;
    unsigned hyper files;
    unsigned hyper free_files;
    unsigned hyper available_files;
    unsigned int unchanging_seconds;
};

union nfs3_fsstat_result switch (nfs3_status status) {
case NFS3_OK:
    nfs3_usage ok;
default:
    nfs3_attributes *attributes;
};

struct nfs3_transfer_sizes {
    unsigned int most;
    unsigned int best;
    unsigned int multiple;
};

struct nfs3_abilities {
    nfs3_attributes *attributes;
    nfs3_transfer_sizes read;
    nfs3_transfer_sizes write;
    unsigned int best_readdir;
    unsigned hyper largest_file;
    nfs3_time precision;
    unsigned int properties;
};

union nfs3_fsinfo_result switch (nfs3_status status) {
case NFS3_OK:
    nfs3_abilities ok;
default:
    nfs3_attributes *attributes;
};

struct nfs3_name_rules {
    nfs3_attributes *attributes;
    unsigned int most_links;
    unsigned int longest_name;
    bool refuses_longer;
    bool chown_restricted;
    bool ignores_case;
    bool keeps_case;
};

union nfs3_pathconf_result switch (nfs3_status status) {
case NFS3_OK:
    nfs3_name_rules ok;
default:
    nfs3_attributes *attributes;
};

program NFS {
    version NFS_3 {
        nfs3_getattr_result NFS_GETATTR(nfs3_handle) = 1;
        nfs3_change_result NFS_SETATTR(nfs3_setattr) = 2;
        nfs3_lookup_result NFS_LOOKUP(nfs3_place) = 3;
        nfs3_access_result NFS_ACCESS(nfs3_access) = 4;
        nfs3_read_result NFS_READ(nfs3_range) = 6;
        nfs3_write_result NFS_WRITE(nfs3_write) = 7;
        nfs3_create_result NFS_CREATE(nfs3_create) = 8;
        nfs3_create_result NFS_MKDIR(nfs3_mkdir) = 9;
        nfs3_change_result NFS_REMOVE(nfs3_place) = 12;
        nfs3_change_result NFS_RMDIR(nfs3_place) = 13;
        nfs3_rename_result NFS_RENAME(nfs3_rename) = 14;
        nfs3_readdir_result NFS_READDIR(nfs3_readdir) = 16;
        nfs3_readdirplus_result NFS_READDIRPLUS(nfs3_readdirplus) = 17;
        nfs3_fsstat_result NFS_FSSTAT(nfs3_handle) = 18;
        nfs3_fsinfo_result NFS_FSINFO(nfs3_handle) = 19;
        nfs3_pathconf_result NFS_PATHCONF(nfs3_handle) = 20;
    } = 3;
} = 100003;

struct mount3_root {
    nfs3_handle folder;
    int flavors<>;
};

union mount3_result switch (nfs3_status status) {
case NFS3_OK:
    mount3_root ok;
default:
    void;
};

program MOUNTD {
    version MOUNTD_3 {
        mount3_result MOUNTD_MOUNT(nfs3_name) = 1;
        void MOUNTD_UNMOUNT(nfs3_name) = 3;
    } = 3;
} = 100005;
