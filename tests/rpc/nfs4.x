/* Enough of NFSv4.0 (RFC 7530) to write and read a file by its name, without opening it. */

enum nfs4_opcode { NFS4_LOOKUP = 15, NFS4_PUTROOTFH = 24, NFS4_READ = 25, NFS4_WRITE = 38 };

struct nfs4_read {
    opaque state[16];
    unsigned hyper offset;
    unsigned int count;
};

struct nfs4_write {
    opaque state[16];
    unsigned hyper offset;
    unsigned int stable;
    opaque data<>;
};

union nfs4_operation switch (nfs4_opcode code) {
case NFS4_LOOKUP: string name<>;
case NFS4_PUTROOTFH: void;
case NFS4_READ: nfs4_read read;
case NFS4_WRITE: nfs4_write write;
};

struct nfs4_call {
    string tag<>;
    unsigned int minor_version;
    nfs4_operation operations<>;
};

/* These are as they come after success. */
struct nfs4_got {
    unsigned int status;
    bool end;
    opaque data<>;
};

struct nfs4_written {
    unsigned int status;
    unsigned int count;
    unsigned int stable;
    opaque verifier[8];
};

union nfs4_outcome switch (nfs4_opcode code) {
case NFS4_READ: nfs4_got got;
case NFS4_WRITE: nfs4_written written;
default: unsigned int status;
};

struct nfs4_reply {
    unsigned int status;
    string tag<>;
    nfs4_outcome outcomes<>;
};

program NFS4 {
    version NFS4_4 {
        nfs4_reply NFS4_COMPOUND(nfs4_call) = 1;
    } = 4;
} = 100003;
