#include "path/verbs/device/driver.h"

#include <stdlib.h>
#include <string.h>

#include "base/system.h"

/* The first row that fits counts. A software device may name the PCI driver of the interface under
 * it, and mlx4 has mlx5's vendor_id. A device's own name says nothing, as udev changes it. */
static const struct vbl_driver drivers[] = {
    {.name = "rxe", .vendor_id = 0xffffff, .soft = true},
    {.name = "siw", .vendor_id = 0x626d74, .soft = true},
    {.name = "mlx4", .module = "mlx4"},
    {.name = "mlx5", .module = "mlx5", .vendor_id = 0x02c9, .cannot_destroy_opened = true},
    {.name = "bnxt_re", .module = "bnxt", .vendor_id = 0x14e4},
    {.name = "hfi1", .module = "hfi1", .vendor_id = 0x1175},
    {.name = "irdma", .vendor_id = 0x8086},
    {.name = "cxgb4",
     .module = "cxgb4",
     .vendor_id = 0x1425,
     .max_inline = 280,
     .no_srq = "the driver holds receives back while any message is half received",
     .fences_sends_only = true},
    {.name = "qedr",
     .module = "qede",
     .vendor_id = 0x1077,
     .no_srq = "the driver needs a completion queue for each queue pair",
     .needs_own_cq = true},
    {.name = "erdma", .module = "erdma", .vendor_id = 0x1ded, .max_inline = 96},
    {.name = "mana",
     .module = "mana",
     .vendor_id = 0x1414,
     .no_inline = "the driver ignores the flag"},
    {.name = "efa", .module = "efa", .vendor_id = 0x1d0f},
};

/* Reads a file about the PCI function as a string, which is empty if there is none. */
static void read_about(const struct ibv_device *listed, const char *file, char *text, size_t size)
{
    char name[IBV_SYSFS_PATH_MAX + 32];
    vbl_print(name, sizeof name, "%s/device/%s", listed->ibdev_path, file);
    ssize_t got = vbl_read_file(name, text, size - 1);
    text[got < 0 ? 0 : got] = '\0';
}

const struct vbl_driver *vbl_driver_find(const struct ibv_device *listed, uint32_t vendor_id,
                                         char module[static 32])
{
    char text[512];
    read_about(listed, "uevent", text, sizeof text);
    const char *line = strstr(text, "DRIVER="), *name = line ? line + strlen("DRIVER=") : "";
    vbl_print(module, 32, "%.*s", (int)strcspn(name, "\n"), name);
    for (size_t i = 0; i < sizeof drivers / sizeof *drivers; i++) {
        const struct vbl_driver *row = &drivers[i];
        if ((row->vendor_id && row->vendor_id == vendor_id) ||
            (row->module && !strncmp(module, row->module, strlen(row->module))))
            return row;
    }
    return NULL;
}

int vbl_device_node(const struct ibv_device *listed)
{
    char text[16];
    read_about(listed, "numa_node", text, sizeof text);
    return *text ? (int)strtol(text, NULL, 10) : -1;
}
