#!/busybox sh
# The guest's first process. It makes the host's files its root, under a layer in memory that takes
# all writes, and runs /.guest/job there. /.guest is the one folder that it shares writably.
set -eu

if [ "${1-}" != inside ]; then
    /busybox mkdir -p /bin /host /layer /new
    /busybox --install -s /bin
    export PATH=/bin
    for module in /modules/*; do insmod "$module"; done
    mount -t 9p -o ro,trans=virtio,msize=512000,cache=loose host /host
    mount -t tmpfs layer /layer
    mkdir /layer/upper /layer/work
    mount -t overlay -o lowerdir=/host,upperdir=/layer/upper,workdir=/layer/work root /new
    mkdir /new/.guest /new/.boot
    mount -t 9p -o trans=virtio,msize=512000 job /new/.guest
    cp /busybox /init /new/.boot
    exec switch_root /new /.boot/busybox sh /.boot/init inside
fi

/.boot/busybox mount -t proc proc /proc
/.boot/busybox --install -s /.boot
export PATH=/.boot
mount -t sysfs sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t devtmpfs dev /dev
mkdir -p /dev/pts /dev/shm /lib/modules
mount -t devpts devpts /dev/pts
mount -t tmpfs shm /dev/shm
mount -t tmpfs -o mode=755 run /run
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
mount --bind "$(readlink /.guest/modules)" /lib/modules
# No udev is here to load these when their device files are opened.
/sbin/modprobe tun
ip link set lo up

# A port can be opened only once, so the job writes to a pipe. What it leaves running may hold that.
until [ -e /dev/vport*p1 ]; do sleep 0.1; done
mkfifo /.output
cat /.output >"$(echo /dev/vport*p1)" &
copier=$!
status=0
/bin/sh /.guest/job </dev/null >/.output 2>&1 || status=$?
(sleep 1 && kill $copier) &
wait $copier || true
echo $status >/.guest/status
sync
poweroff -f
