#include "rig.h"

#include <dirent.h>
#include <malloc.h>
#include <sys/resource.h>
#include <time.h>

static int count_entries(const char *name)
{
    DIR *folder = opendir(name);
    CHECK(folder);
    int count = 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

int open_descriptors(void)
{
    return count_entries("/proc/self/fd");
}

const char *state_of(pid_t process)
{
    char line[256] = "";
    FILE *status = fopen(text("/proc/%d/status", process), "r");
    CHECK(status);
    while (fgets(line, sizeof line, status) && strncmp(line, "State:", 6) != 0)
        continue;
    fclose(status);
    return text("%s", line);
}

bool has_other_threads(void)
{
    return count_entries("/proc/self/task") > 3; /* with . and .. */
}

bool is_simulated(void)
{
    return false;
}

static int count_resources(const char *kind)
{
    const char *command =
        text("PATH=$PATH:/usr/sbin; rdma resource show %s pid %d", kind, getpid());
    /* NOLINTNEXTLINE(cert-env33-c): nothing in the command comes from outside */
    FILE *list = popen(command, "r");
    CHECK(list);
    int count = 0;
    for (int c; (c = getc(list)) != EOF;)
        count += c == '\n';
    EQUAL(pclose(list), 0);
    return count;
}

int kernel_queue_pairs(void)
{
    return target.path == VBL_RDMA ? count_resources("qp") : 0;
}

int kernel_shared_queues(void)
{
    return count_resources("srq");
}

#ifdef __SANITIZE_ADDRESS__
size_t __sanitizer_get_current_allocated_bytes(void);
#endif

int64_t heap_bytes(void)
{
#ifdef __SANITIZE_ADDRESS__
    return (int64_t)__sanitizer_get_current_allocated_bytes();
#else
    struct mallinfo2 info = mallinfo2();
    return (int64_t)(info.uordblks + info.hblkhd);
#endif
}

/* Rings, pools and queues. Private memory counts only when resident, and not at all under
 * AddressSanitizer, which holds on to what is freed. */
int64_t mapped_bytes(void)
{
    FILE *maps = fopen("/proc/self/smaps", "r");
    CHECK(maps);
    int64_t total = 0;
    bool heap = false;
    for (char line[512], *rest; fgets(line, sizeof line, maps);) {
        uint64_t from = strtoull(line, &rest, 16);
        if (*rest == '-') {
            uint64_t to = strtoull(rest + 1, &rest, 16);
            heap = strstr(rest, "[heap]") != NULL;
            if (rest[4] == 's')
                total += (int64_t)(to - from);
        }
#ifndef __SANITIZE_ADDRESS__
        if (!heap && strncmp(line, "Anonymous:", 10) == 0)
            total += strtoll(line + 10, NULL, 10) * 1024;
#endif
    }
    (void)heap;
    fclose(maps);
    return total;
}

/* What the process has touched of its heap and of shared memory, less what it has given back. */
static int64_t status_bytes(const char *field)
{
    FILE *status = fopen("/proc/self/status", "r");
    CHECK(status);
    int64_t total = 0;
    for (char line[256]; fgets(line, sizeof line, status);)
        if (!strncmp(line, field, strlen(field)))
            total = strtoll(line + strlen(field), NULL, 10) * 1024;
    fclose(status);
    return total;
}

int64_t private_bytes(void)
{
    return status_bytes("RssAnon:");
}

int64_t shared_bytes(void)
{
    return status_bytes("RssShmem:");
}

int64_t cpu_us(void)
{
    struct timespec used;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return used.tv_sec * 1000000 + used.tv_nsec / 1000;
}

void limit_descriptors(pid_t process, size_t count)
{
    struct rlimit limit;
    EQUAL(prlimit(process, RLIMIT_NOFILE, NULL, &limit), 0);
    limit.rlim_cur = count ? count : limit.rlim_max;
    EQUAL(prlimit(process, RLIMIT_NOFILE, &limit, NULL), 0);
}
