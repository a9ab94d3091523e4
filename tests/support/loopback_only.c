// Preloaded into a process and its children. It stops each call that would reach beyond this machine, or
// listen there, before the call is made, and adds a line to the file that LOOPBACK_ONLY_LOG names.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static const char* log_path = "/dev/stderr";

// Ray's processes overwrite their environment to set their titles, so it is read first.
__attribute__((constructor)) static void find_log(void) {
  const char* path = getenv("LOOPBACK_ONLY_LOG");
  if (path) log_path = strdup(path);
}

static int stop(const char* call, const char* host) {
  int log = open(log_path, O_WRONLY | O_APPEND | O_CREAT, 0600);
  dprintf(log, "%s %s\n", call, host);
  close(log);
  errno = ENETUNREACH;
  return -1;
}

static int is_loopback(const char* host) {
  return !strncmp(host, "127.", 4) || !strncmp(host, "::ffff:127.", 11) || !strcmp(host, "::1") ||
         !strcmp(host, "localhost");
}

static int check(const char* call, const struct sockaddr* address) {
  char host[INET6_ADDRSTRLEN];
  if (!address || (address->sa_family != AF_INET && address->sa_family != AF_INET6)) return 0;
  const void* bytes = address->sa_family == AF_INET ? (void*)&((struct sockaddr_in*)address)->sin_addr
                                                    : (void*)&((struct sockaddr_in6*)address)->sin6_addr;
  inet_ntop(address->sa_family, bytes, host, sizeof host);
  return is_loopback(host) ? 0 : stop(call, host);
}

int connect(int socket, __CONST_SOCKADDR_ARG address, socklen_t length) {
  return check("connect", address.__sockaddr__) ? -1 : REAL(connect)(socket, address, length);
}

ssize_t sendto(int socket, const void* data, size_t size, int flags, __CONST_SOCKADDR_ARG address,
               socklen_t length) {
  return check("sendto", address.__sockaddr__) ? -1
                                               : REAL(sendto)(socket, data, size, flags, address, length);
}

int listen(int socket, int backlog) {
  struct sockaddr_storage address = {0};
  socklen_t length = sizeof address;
  getsockname(socket, (struct sockaddr*)&address, &length);
  return check("listen", (struct sockaddr*)&address) ? -1 : REAL(listen)(socket, backlog);
}

// The C library's resolver does not go through `connect` above, so a name is stopped here.
int getaddrinfo(const char* host, const char* service, const struct addrinfo* hints,
                struct addrinfo** found) {
  struct in6_addr number;
  int is_name = host && *host && !inet_pton(AF_INET, host, &number) && !inet_pton(AF_INET6, host, &number);
  if (is_name && !is_loopback(host) && stop("getaddrinfo", host)) return EAI_FAIL;
  return REAL(getaddrinfo)(host, service, hints, found);
}
